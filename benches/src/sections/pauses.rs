//! The slowest checks while the table grows, is gossiped and is swept; and allocations.

use std::hint::black_box;
use std::time::{Duration, Instant};

use driftgate::{Config, Node};
use hdrhistogram::Histogram;

use crate::Options;
use crate::support::cluster::{Cluster, block_on};
use crate::support::peers::{self, Rate};
use crate::support::table::{Table, judged, nanos, time};
use crate::support::{allocations, keys, timing};

/// Long enough for a million idle keys to be gossiped, then forgotten.
const UPKEEP: Duration = Duration::from_secs(7);
const LONGEST_PAUSE: u64 = 1_000_000;

pub fn run(options: &Options) {
    let table = Table::new(
        "Each check timed on its own, clock included: while a million keys arrive, then Zipf \
         traffic while those are gossiped and forgotten. The round with the median worst.",
        &["Case", "p50", "p99.9", "p99.999", "worst ≤ 1 ms"],
    );
    let (new, busy) = (keys::shuffled_million(), keys::zipf());
    let report = |name: &str, ours: bool, round: &dyn Fn() -> [Histogram<u64>; 2]| {
        if !options.wants(name) {
            return;
        }
        let mut rounds: Vec<_> = (0..options.rounds()).map(|_| round()).collect();
        for (nth, phase) in ["growing", "upkeep"].into_iter().enumerate() {
            rounds.sort_by_key(|phases| phases[nth].max());
            let times = &rounds[rounds.len() / 2][nth];
            let quantiles = [0.5, 0.999, 0.99999].map(|q| nanos(times.value_at_quantile(q) as f64));
            let mut worst = time(Duration::from_nanos(times.max()));
            if ours {
                worst = judged(worst, times.max() <= LONGEST_PAUSE);
            }
            let cells = quantiles.into_iter().chain([worst]);
            table.row(&format!("{name}, {phase}"), cells);
        }
    };
    report("Driftgate", true, &|| {
        let cluster = Cluster::start(&Rate::GOSSIPED.policy("api"));
        let api = cluster.limiter("api");
        phases(&new, &busy, UPKEEP, |key| api.try_check(key).is_some())
    });
    // Growth and sweeping alone, without other members that compete for the cores.
    report("Driftgate without peers", true, &|| {
        let config = Config::parse(&Rate::AMPLE.policy("api")).unwrap();
        let node = block_on(Node::start(config)).unwrap();
        let api = node.limiter("api").unwrap();
        phases(&new, &busy, UPKEEP, |key| api.try_check(key).is_some())
    });
    report("governor", false, &|| {
        let governor = peers::governor(Rate::GOSSIPED);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(2500));
                governor.retain_recent();
            });
            phases(&new, &busy, UPKEEP / 2, |key| {
                governor.check_key(key).is_ok()
            })
        })
    });
    report("no limiter", false, &|| {
        phases(&new, &busy, UPKEEP / 2, |key| key.is_empty())
    });
    count_allocations(&busy);
}

fn phases(
    new: &[String],
    busy: &[String],
    upkeep: Duration,
    check: impl Fn(&String) -> bool,
) -> [Histogram<u64>; 2] {
    let pass = |keys: &[String], times: &mut Histogram<u64>| {
        for key in keys {
            let start = Instant::now();
            black_box(check(black_box(key)));
            times.saturating_record(start.elapsed().as_nanos() as u64);
        }
    };
    let mut phases = [(); 2].map(|()| Histogram::new_with_max(60_000_000_000, 3).unwrap());
    pass(new, &mut phases[0]);
    let start = Instant::now();
    while start.elapsed() < upkeep {
        pass(busy, &mut phases[1]);
    }
    phases
}

fn count_allocations(requests: &[String]) {
    let caption = format!("Allocations in {} checks of known keys.", requests.len());
    let table = Table::new(&caption, &["Case", "try_check", "check"]);
    let cluster =
        Cluster::start(&(Rate::GOSSIPED.policy("allowed") + &Rate::SCARCE.policy("refused")));
    for name in ["allowed", "refused"] {
        let limiter = cluster.limiter(name);
        let mut requests = requests.to_vec();
        if name == "refused" {
            requests.fill(keys::key(0));
        }
        let count = |call: timing::Batch| {
            call(&requests);
            let made = allocations::made_by(|| _ = call(&requests));
            judged(made.to_string(), made == 0)
        };
        let waiting = count(timing::check(&limiter));
        table.row(name, [count(timing::try_check(&limiter)), waiting]);
    }
}
