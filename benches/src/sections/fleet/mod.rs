//! Accuracy and cost on real loopback clusters, with rateguard judged by the same checker.

mod player;
mod traffic;

use std::net::SocketAddr;
use std::time::Duration;

use driftgate::Secret;
pub use player::PLAYER;

use self::player::{Load, Seat, Usage, ZIPF_RATE};
use self::traffic::{DIAL, LIMIT, PATTERNS, Record};
use crate::Options;
use crate::support::child::Child;
use crate::support::cluster::block_on;
use crate::support::host;
use crate::support::peers::{Period, Rate, Rateguard};
use crate::support::table::{Table, judged, percent};

/// Time for every process to get its orders, and for the last load's keys to refill.
const LEAD_TIME: Duration = Duration::from_secs(2);

pub fn run(options: &Options) {
    let (seconds, brief) = options.pick((6.0, 2.0), (60.0, 5.0));
    let mut costs = Vec::new();
    for nodes in [3, 9, 30] {
        let name = format!("{nodes} nodes");
        if !options.wants(&name) {
            continue;
        }
        let mut fleet = Fleet::start(nodes);
        costs.push((
            format!("{name}, idle"),
            nodes,
            Load::Idle,
            fleet.run(Load::Idle, brief).1,
        ));
        // The smallest fleet only shows how the idle cost grows.
        if nodes == 3 {
            continue;
        }
        let (ours, rivals) = std::thread::scope(|scope| {
            // Its burst is per node, so it can be given the whole burst or a node's part of it.
            let bursts = [LIMIT, LIMIT / nodes as u32]
                .into_iter()
                .filter(|_| nodes == 9);
            let start = |burst| scope.spawn(move || run_rateguard(nodes, burst, seconds));
            let rivals: Vec<_> = bursts.map(start).collect();
            let (records, usage) = fleet.run(Load::Patterns, seconds);
            costs.push((
                format!("{name}, the 8 patterns"),
                nodes,
                Load::Patterns,
                usage,
            ));
            let rivals: Vec<_> = rivals.into_iter().map(|run| run.join().unwrap()).collect();
            (records, rivals)
        });
        print_accuracy(&name, seconds, &ours, &rivals);
        costs.push((
            format!("{name}, Zipf"),
            nodes,
            Load::Zipf,
            fleet.run(Load::Zipf, brief).1,
        ));
    }

    let table = Table::new(
        "What the mean node sends and uses each second, without QUIC's headers. Zipf is 10,000 \
         requests a second over 10,000 keys.",
        &[
            "Case",
            "frames",
            "bytes",
            "to other regions",
            "membership bytes",
            "CPU",
            "frames a request",
            "bytes a request",
        ],
    );
    for (name, nodes, load, usage) in costs {
        let sent = [
            usage.frames,
            usage.bytes,
            usage.cross_region_bytes,
            usage.membership_bytes,
        ];
        let mut cells = sent.map(|count| format!("{count:.0}")).to_vec();
        cells.push(match load {
            Load::Idle => judged(percent(usage.cpu), usage.cpu <= 0.005),
            _ => percent(usage.cpu),
        });
        if let Load::Zipf = load {
            let each = [usage.frames, usage.bytes].map(|sent| sent * nodes as f64 / ZIPF_RATE);
            cells.extend([format!("{:.3}", each[0]), format!("{:.0}", each[1])]);
        }
        table.row(&name, cells);
    }
}

fn print_accuracy(name: &str, seconds: f64, ours: &[Record], rivals: &[Vec<Record>]) {
    let headings = [
        "Traffic",
        "overshoot",
        "shortfall",
        "rateguard, burst 100",
        "rateguard, burst 11",
    ];
    let caption =
        format!("{name} at {LIMIT}/s for {seconds} s. Any pair is overshoot / shortfall.");
    let table = Table::new(&caption, &headings[..3 + rivals.len()]);
    for (nth, pattern) in PATTERNS.iter().enumerate() {
        let report = traffic::judge(ours, nth);
        let (overshoot, shortfall) = (report.overshoot(), report.shortfall());
        let cells = [
            judged(percent(overshoot), overshoot <= DIAL),
            judged(percent(shortfall), shortfall <= pattern.shortfall),
        ];
        let rivals = rivals.iter().map(|records| {
            let report = traffic::judge(records, nth);
            format!(
                "{} / {}",
                percent(report.overshoot()),
                percent(report.shortfall())
            )
        });
        table.row(pattern.name, cells.into_iter().chain(rivals));
    }
}

fn run_rateguard(nodes: usize, burst: u32, seconds: f64) -> Vec<Record> {
    let cluster = Rateguard::start(nodes, Rate::new(LIMIT, Period::Second, burst), 0);
    let check = |node: usize, key| {
        let guard = cluster.guards[node].clone();
        async move { guard.check(key).is_allowed() }
    };
    let run = (nodes, seconds, host::now() + LEAD_TIME);
    block_on(traffic::play(run, |_| true, check))
}

/// A process for each node.
struct Fleet(Vec<Child>);

impl Fleet {
    fn start(nodes: usize) -> Self {
        let (secret, mut seed) = (Secret::generate(), None);
        let start = |index| {
            let secret = secret.expose().to_owned();
            let seat = Seat {
                index,
                nodes,
                secret,
                seed,
            };
            let mut player = Child::spawn(&PLAYER, seat);
            seed = seed.or(player.receive::<Option<SocketAddr>>());
            player
        };
        let mut players: Vec<_> = (0..nodes).map(start).collect();
        players.iter_mut().for_each(Child::receive::<()>);
        Self(players)
    }

    /// Every decision, and the mean node's usage.
    fn run(&mut self, load: Load, seconds: f64) -> (Vec<Record>, Usage) {
        let start = host::now() + LEAD_TIME;
        self.0
            .iter_mut()
            .for_each(|player| player.send((load, seconds, start)));
        let (records, usages): (Vec<Vec<Record>>, Vec<Usage>) = self
            .0
            .iter_mut()
            .map(Child::receive::<(Vec<Record>, Usage)>)
            .unzip();
        let mean = |of: fn(&Usage) -> f64| usages.iter().map(of).sum::<f64>() / usages.len() as f64;
        let usage = Usage {
            cpu: mean(|usage| usage.cpu),
            frames: mean(|usage| usage.frames),
            bytes: mean(|usage| usage.bytes),
            cross_region_bytes: mean(|usage| usage.cross_region_bytes),
            membership_bytes: mean(|usage| usage.membership_bytes),
        };
        (records.concat(), usage)
    }
}
