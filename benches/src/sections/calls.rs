//! What each algorithm and each other kind of check costs, on a node of a running cluster.

use std::fmt::Write;
use std::hint::black_box;
use std::time::Duration;

use driftgate::{Charge, Limiter};

use crate::Options;
use crate::support::cluster::{ALGORITHMS, Cluster, block_on, policy, roomy_policy};
use crate::support::keys;
use crate::support::peers::Rate;
use crate::support::table::{Table, nanos};
use crate::support::timing::{self, Batch, Sample, Until, batch, measure};

const SLICE: Until = Until::Elapsed(Duration::from_millis(150));
const OVERRIDES: &str = "100,000 overrides";
const MOST_LIMITS: usize = 16;

pub fn run(options: &Options) {
    let table = Table::new(
        "Elapsed time for each allowed call, on one thread.",
        &["Case", "hot key", "Zipf 10,000"],
    );
    let cluster = Cluster::start(&policies(100_000 * usize::from(options.wants(OVERRIDES))));
    let traffic = [keys::hot(), keys::zipf()];
    let row_of = |name: &str, traffic: &[Vec<String>; 2], call: Batch| {
        if options.wants(name) {
            let times = traffic.iter().map(|keys| nanos(time(options, &call, keys)));
            table.row(name, times);
        }
    };
    let row = |name: &str, call: Batch| row_of(name, &traffic, call);

    for algorithm in ALGORITHMS {
        row(algorithm, timing::try_check(&cluster.limiter(algorithm)));
    }
    let api = cluster.limiter("limit-0");
    let read_all = |key: &String| {
        let decision = api.try_check(key).unwrap();
        black_box((decision.limit(), decision.remaining(), decision.reset()));
        decision.is_allowed()
    };
    row("reading limit, remaining and reset", batch(read_all));
    let weighted = |key: &String| api.try_check_n(key, black_box(3)).is_some();
    row("a weighted cost", batch(weighted));
    let long = |keys: &Vec<String>| keys.iter().map(|key| format!("{key:->64}")).collect();
    let long_keys = traffic.each_ref().map(long);
    row_of("64-byte keys", &long_keys, timing::try_check(&api));
    let overridden = cluster.limiter("overridden");
    row(OVERRIDES, timing::try_check(&overridden));
    row("peek", batch(|key| api.peek(key).is_allowed()));
    row(
        "reserve, then settle",
        reserve(&cluster.limiter("token-bucket")),
    );

    let limiters: Vec<_> = (0..MOST_LIMITS)
        .map(|nth| cluster.limiter(&format!("limit-{nth}")))
        .collect();
    row("2 limits, all or none", all_of::<2>(&cluster, &limiters));
    row("4 limits, all or none", all_of::<4>(&cluster, &limiters));
    row(
        "16 limits, all or none",
        all_of::<MOST_LIMITS>(&cluster, &limiters),
    );

    let name = "on borrowed refill";
    if options.wants(name) {
        let unhindered = time(options, &timing::check(&api), &traffic[0]);
        table.row(name, [nanos(on_borrowed_refill(unhindered, &traffic[0]))]);
    }
}

fn policies(overrides: usize) -> String {
    let mut toml = ALGORITHMS.map(roomy_policy).concat();
    toml.extend((0..MOST_LIMITS).map(|nth| Rate::AMPLE.policy(&format!("limit-{nth}"))));
    toml += &(Rate::AMPLE.policy("overridden") + "[policy.overrides]\n");
    for nth in 0..overrides {
        let (key, count) = (keys::key(nth), 1_000_000_000 + nth);
        writeln!(toml, "{key:?} = {{ limit = \"{count}/s\" }}").unwrap();
    }
    toml
}

fn time(options: &Options, call: &Batch, keys: &[String]) -> f64 {
    call(keys);
    let round = |_| measure(call, keys, 1, SLICE, || ());
    let sample = Sample::median(&(0..options.rounds()).map(round).collect::<Vec<_>>());
    assert!(
        sample.allowed > 0.99,
        "the limit is too small for this machine"
    );
    sample.wall
}

fn reserve(limiter: &Limiter) -> Batch<'_> {
    Box::new(|keys| {
        block_on(async {
            let mut allowed = 0;
            for key in keys {
                let reservation = limiter.reserve(key, 3).await;
                allowed += usize::from(reservation.is_allowed());
                reservation.settle(2);
            }
            allowed
        })
    })
}

fn all_of<'a, const N: usize>(cluster: &'a Cluster, limiters: &'a [Limiter]) -> Batch<'a> {
    let node = &cluster.node;
    batch(move |key| {
        let charges: [_; N] = std::array::from_fn(|nth| Charge::new(&limiters[nth], key));
        node.try_check_all(&charges)
            .is_some_and(|all| all.is_allowed())
    })
}

/// One node spends more than its third of a key's rate, so each check needs the fine clock to
/// know that its loan still holds.
fn on_borrowed_refill(unhindered: f64, keys: &[String]) -> f64 {
    // Such checks take about three times as long, so they spend about two thirds of this.
    let rate = 0.5e9 / unhindered;
    let limit = format!("{rate:.0}/s");
    let cluster = Cluster::start(&policy("api", &limit, ""));
    let api = cluster.limiter("api");
    let call = timing::check(&api);
    let run = |millis| {
        measure(
            &call,
            keys,
            1,
            Until::Elapsed(Duration::from_millis(millis)),
            || (),
        )
    };
    run(1500);
    let sample = run(500);
    let admitted = sample.allowed * 1e9 / sample.wall;
    if admitted < rate / 3.0 || sample.allowed < 0.99 {
        let (share, allowed) = (admitted / rate * 100.0, sample.allowed * 100.0);
        eprintln!("warning: {allowed:.0}% were allowed, and spent {share:.0}% of the rate");
    }
    sample.wall
}
