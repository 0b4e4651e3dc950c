//! Bytes for each key, and what a large table does to joining and to an idle node.
//!
//! Each figure is the growth of a fresh process's resident memory, so it includes the allocator's
//! waste and whatever gossip leaves behind.

use std::time::{Duration, Instant};

use driftgate::Limiter;
use serde::{Deserialize, Serialize};

use crate::Options;
use crate::support::child::{self, Child, Role};
use crate::support::cluster::{ALGORITHMS, Cluster, block_on, policy};
use crate::support::peers::{self, Rate};
use crate::support::table::{Table, judged, percent, time};
use crate::support::{host, keys, timing};

const MOST_BYTES: f64 = 128.0;

pub const WEIGHER: Role = Role {
    name: "weigher",
    run: weigh,
};

pub const HOLDER: Role = Role {
    name: "holder",
    run: hold,
};

pub fn run(options: &Options) {
    let count = options.pick(200_000, keys::MILLION);
    let caption = format!("{count} keys of 12 bytes, each charged once. A permit is held.");
    let table = Table::new(&caption, &["Limiter", "bytes a key"]);
    let names = ALGORITHMS.into_iter().chain(["governor"]);
    for name in names.filter(|name| options.wants(name)) {
        let bytes: f64 = Child::spawn(&WEIGHER, (name, count)).receive();
        table.row(name, [format!("{bytes:.0}")]);
    }

    let table = Table::new(
        "A three-node cluster that holds many keys, none of them full.",
        &[
            "Keys",
            "bytes a key ≤ 128",
            "idle CPU ≤ 0.5%",
            "status",
            "a node joins",
            "reload",
            "memory returned",
        ],
    );
    for &count in options.pick(&[keys::MILLION][..], &[keys::MILLION, 10 * keys::MILLION]) {
        let name = format!("{} million", count / keys::MILLION);
        if !options.wants(&name) {
            continue;
        }
        let held: Held = Child::spawn(&HOLDER, count).receive();
        if held.joined_keys < count as u64 {
            eprintln!(
                "warning: the new node was ready with {} keys",
                held.joined_keys
            );
        }
        let cells = [
            judged(format!("{:.0}", held.bytes), held.bytes <= MOST_BYTES),
            judged(percent(held.idle_cpu), held.idle_cpu <= 0.005),
            time(held.status),
            time(held.join),
            time(held.reload),
            percent(held.returned),
        ];
        table.row(&name, cells);
    }
}

/// Charges each key once, at about a million a second, and waits until that has been gossiped.
fn fill(limiter: &Limiter, count: usize, mut keep: impl FnMut(driftgate::Decision)) {
    let start = Instant::now();
    for nth in 0..count {
        keep(block_on(limiter.check(&keys::key(nth))));
        if nth % 1000 == 0 {
            std::thread::sleep(Duration::from_micros(nth as u64).saturating_sub(start.elapsed()));
        }
    }
    std::thread::sleep(Duration::from_secs(1));
    host::wait_until_quiet();
}

fn weigh() {
    let (name, count): (String, usize) = child::receive();
    let each = |before| (host::resident() - before) / count as f64;
    if name == "governor" {
        let (governor, before) = (peers::governor(Rate::SCARCE), host::resident());
        (0..count).for_each(|nth| _ = governor.check_key(&keys::key(nth)));
        return child::reply(each(before));
    }
    let limit = if name == "concurrency" {
        "100"
    } else {
        "100/day"
    };
    let cluster = Cluster::start(&policy("api", limit, &format!("algorithm = {name:?}")));
    let before = host::resident();
    fill(&cluster.limiter("api"), count, std::mem::forget);
    child::reply(each(before));
}

#[derive(Serialize, Deserialize)]
struct Held {
    bytes: f64,
    idle_cpu: f64,
    status: Duration,
    join: Duration,
    joined_keys: u64,
    reload: Duration,
    /// Of what the keys took, once they are forgotten.
    returned: f64,
}

fn hold() {
    let count: usize = child::receive();
    let file = |limit| format!("[node]\nmax_keys = {}\n", 2 * count) + &policy("api", limit, "");
    let slow = file("100/day");
    let cluster = Cluster::start(&slow);
    let node = &cluster.node;
    let empty = host::resident();
    fill(&cluster.limiter("api"), count, drop);
    // Each key is looked at once more, at the first heartbeat five drift windows after its use.
    std::thread::sleep(Duration::from_secs(7));
    host::wait_until_quiet();
    let full = host::resident();

    // A member that fell behind fetches what it missed, which takes as long as a join.
    let second = |_| {
        let cpu = host::own_cpu();
        std::thread::sleep(Duration::from_secs(1));
        (host::own_cpu() - cpu).as_secs_f64()
    };
    (0..60).map(second).find(|&cpu| cpu < 0.05);
    let idle_cpu = timing::median((0..3).map(second));
    let status = timing::time_of(5, || node.status());

    let start = Instant::now();
    let mut joiner = cluster.spawn_member(&slow);
    let joined_keys = joiner.receive();
    let join = start.elapsed();
    host::wait_until_quiet();

    // Under this limit every key is soon full, and so forgotten.
    let mut config = (*node.config()).clone();
    config.policies = driftgate::Config::parse(&file("100/s")).unwrap().policies;
    let reload = timing::time_of(1, || node.reload(config.clone()).unwrap());
    driftgate_tests::wait_until("the keys are forgotten", || node.status().keys == 0);
    std::thread::sleep(Duration::from_secs(2));
    child::reply(Held {
        bytes: (full - empty) / count as f64,
        idle_cpu,
        status,
        join,
        joined_keys,
        reload,
        returned: (full - host::resident()) / (full - empty),
    });
}
