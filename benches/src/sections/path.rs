//! `try_check` and `check` on a node of a running cluster, beside governor and rateguard.

use std::time::Duration;

use driftgate::Node;

use crate::Options;
use crate::support::cluster::Cluster;
use crate::support::peers::{self, Rate, Rateguard};
use crate::support::table::{Table, nanos, ratio};
use crate::support::timing::{self, Batch, Sample, Until, batch, measure};
use crate::support::{host, keys};

/// By then the last spends have been gossiped.
const GOSSIP_DELAY: Duration = Duration::from_millis(600);

#[derive(Clone, Copy, PartialEq)]
enum Traffic {
    Hot,
    Zipf,
    Million,
    New,
}

impl Traffic {
    fn name(self) -> &'static str {
        match self {
            Self::Hot => "hot key",
            Self::Zipf => "Zipf 10,000",
            Self::Million => "million keys",
            Self::New => "new keys",
        }
    }

    fn requests(self) -> Vec<String> {
        match self {
            Self::Hot => keys::hot(),
            Self::Zipf => keys::zipf(),
            Self::Million | Self::New => keys::shuffled_million(),
        }
    }

    /// The keys that each limiter has seen before it is timed.
    fn known(self) -> usize {
        match self {
            Self::Hot => 1,
            Self::Zipf => 10_000,
            Self::Million => keys::MILLION,
            Self::New => 0,
        }
    }
}

/// One row's contenders: `try_check`, `check`, governor, governor with foldhash, rateguard.
type Row = [Vec<Sample>; 5];

pub fn run(options: &Options) {
    let table = Table::new(
        "Elapsed time for each check, then the slower of Driftgate's two calls against each peer.",
        &[
            "Case",
            "try_check",
            "check",
            "governor",
            "foldhash",
            "rateguard",
            "governor ≥ 2",
            "foldhash ≥ 1",
            "rateguard ≥ 3",
        ],
    );
    let outcomes = [
        ("allowed", Rate::AMPLE),
        ("gossiped", Rate::GOSSIPED),
        ("refused", Rate::SCARCE),
    ];
    let mut measured = Vec::new();
    for traffic in [Traffic::Hot, Traffic::Zipf, Traffic::Million, Traffic::New] {
        for (outcome, rate) in outcomes {
            let name = format!("{}, {outcome}", traffic.name());
            // No limiter refuses a key that it has never seen.
            if !options.wants(&name) || (traffic, rate) == (Traffic::New, Rate::SCARCE) {
                continue;
            }
            let mut case = Case::new(options, traffic, rate);
            case.measure();
            for (threads, row) in case.rows {
                let row = row.map(|samples| Sample::median(&samples));
                let name = format!("{name}, {threads} thread{}", &"s"[..threads.min(2) - 1]);
                let wall = row.map(|sample| sample.wall);
                let ours = wall[0].max(wall[1]);
                let ratios = [(2, 2.0), (3, 1.0), (4, 3.0)];
                let ratios = ratios.map(|(peer, target)| ratio(wall[peer] / ours, target));
                table.row(&name, wall.map(nanos).into_iter().chain(ratios));
                measured.push((name, row));
            }
        }
    }

    let table = Table::new(
        "CPU time for each check, background threads included.",
        &[
            "Case",
            "try_check",
            "check",
            "governor",
            "foldhash",
            "rateguard",
            "of try_check, in the background",
        ],
    );
    for (name, row) in measured {
        let figures = row.map(|sample| sample.cpu);
        let background = (row[0].cpu - row[0].callers).max(0.0);
        table.row(&name, figures.into_iter().chain([background]).map(nanos));
    }
}

/// For each key a like one that `node` holds, so that a million are exhausted without a loan each.
fn held_by(node: &Node, keys: &[String]) -> Vec<String> {
    let is_held = |key: &String| node.inspect_key("api", key).unwrap().quotas[0].tokens.share > 0.0;
    let like = |key| (0..).map(|nth| format!("{key}{nth}")).find(is_held);
    keys.iter().filter_map(like).collect()
}

struct Case {
    traffic: Traffic,
    rate: Rate,
    requests: Vec<String>,
    known: Vec<String>,
    until: Until,
    rounds: usize,
    rows: Vec<(usize, Row)>,
}

impl Case {
    fn new(options: &Options, traffic: Traffic, rate: Rate) -> Self {
        let mut threads = vec![1, host::cores()];
        threads.dedup();
        let millis = if traffic == Traffic::Million {
            600
        } else {
            200
        };
        Self {
            traffic,
            rate,
            requests: traffic.requests(),
            known: keys::distinct(traffic.known()),
            until: match traffic {
                Traffic::New => Until::EachKeyOnce,
                _ => Until::Elapsed(Duration::from_millis(millis)),
            },
            rounds: options.rounds(),
            rows: threads.into_iter().map(|n| (n, Row::default())).collect(),
        }
    }

    fn measure(&mut self) {
        if self.traffic == Traffic::New {
            self.measure_empty_tables();
        } else {
            self.measure_filled_tables();
        }
    }

    fn measure_filled_tables(&mut self) {
        let cluster = Cluster::start(&self.rate.policy("api"));
        let api = cluster.limiter("api");
        let (governor, foldhash) = (
            peers::governor(self.rate),
            peers::governor_foldhash(self.rate),
        );
        let contenders = [
            timing::try_check(&api),
            timing::check(&api),
            batch(|key| governor.check_key(key).is_ok()),
            batch(|key| foldhash.check_key(key).is_ok()),
        ];
        if self.rate == Rate::SCARCE {
            self.known = held_by(&cluster.node, &self.known);
            self.requests = held_by(&cluster.node, &self.requests);
        }
        // This also exhausts the keys, in a case of refusals.
        contenders.iter().for_each(|one| _ = one(&self.known));
        self.wait_for_gossip();
        for _ in 0..self.rounds {
            for row in 0..self.rows.len() {
                // A key that has been full for a few seconds is forgotten.
                contenders[0](&self.known);
                for (column, contender) in contenders.iter().enumerate() {
                    self.sample(row, column, contender);
                }
            }
        }
        drop(contenders);
        drop(cluster);

        // It scans its table all the time, which would slow the others down.
        let rateguard = self.start_rateguard();
        let contender = batch(|key| rateguard.guards[0].check(key).is_allowed());
        contender(&self.known);
        for _ in 0..self.rounds {
            (0..self.rows.len()).for_each(|row| self.sample(row, 4, &contender));
        }
    }

    fn measure_empty_tables(&mut self) {
        for _ in 0..self.rounds {
            for row in 0..self.rows.len() {
                for (column, call) in [timing::try_check, timing::check].into_iter().enumerate() {
                    let cluster = Cluster::start(&self.rate.policy("api"));
                    self.sample(row, column, &call(&cluster.limiter("api")));
                }
                let governor = peers::governor(self.rate);
                self.sample(row, 2, &batch(|key| governor.check_key(key).is_ok()));
                let foldhash = peers::governor_foldhash(self.rate);
                self.sample(row, 3, &batch(|key| foldhash.check_key(key).is_ok()));
                let rateguard = self.start_rateguard();
                let guard = &rateguard.guards[0];
                self.sample(row, 4, &batch(|key| guard.check(key).is_allowed()));
            }
        }
    }

    fn start_rateguard(&self) -> Rateguard {
        // Its burst is too small for a hot key under the slow limit, and its path is the same.
        let rate = match self.rate {
            Rate::GOSSIPED => Rate::AMPLE,
            rate => rate,
        };
        let keys = match self.traffic {
            Traffic::New => self.requests.len(),
            _ => self.known.len(),
        };
        Rateguard::start(3, rate, keys)
    }

    fn wait_for_gossip(&self) {
        let many_keys = matches!(self.traffic, Traffic::Million | Traffic::New);
        if many_keys || self.rate == Rate::GOSSIPED {
            std::thread::sleep(GOSSIP_DELAY);
        }
        host::wait_until_quiet();
    }

    fn sample(&mut self, row: usize, column: usize, contender: &Batch) {
        let afterwards = || {
            if column < 2 {
                self.wait_for_gossip();
            }
        };
        let threads = self.rows[row].0;
        let sample = measure(contender, &self.requests, threads, self.until, afterwards);
        let expected = f64::from(self.rate != Rate::SCARCE);
        if (sample.allowed - expected).abs() > 0.01 {
            let percent = sample.allowed * 100.0;
            eprintln!("warning: contender {} allowed {percent:.1}%", column + 1);
        }
        self.rows[row].1[column].push(sample);
    }
}
