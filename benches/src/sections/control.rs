//! What an operator waits for: reading a file, starting, reloading, status and metrics.

use std::fmt::Write;

use driftgate::{Config, Node};

use crate::Options;
use crate::support::cluster::{Cluster, block_on, policy, rules};
use crate::support::keys;
use crate::support::table::{Table, time};
use crate::support::timing::time_of;

pub fn run(options: &Options) {
    let table = Table::new(
        "A lone node with 10,000 keys. The reload changes a limit.",
        &["File", "parse", "start", "reload", "status", "metrics"],
    );
    let files = [
        ("1 policy", String::new()),
        ("100 policies", policies(99)),
        ("10,000 policies", policies(9_999)),
        ("1,000 rules", rules(1_000)),
        ("10,000 rules", rules(10_000)),
        ("100,000 overrides", overrides(100_000)),
        ("1,000,000 overrides", overrides(1_000_000)),
    ];
    let largest = options.pick(6, files.len());
    for (name, rest) in files
        .iter()
        .take(largest)
        .filter(|(name, _)| options.wants(name))
    {
        let rounds = if rest.len() > 10_000_000 {
            1
        } else {
            options.rounds()
        };
        let files = ["600/min", "700/min"].map(|limit| policy("api", limit, "") + rest);
        let parse = time_of(rounds, || Config::parse(&files[0]).unwrap());
        let configs = files.map(|file| Config::parse(&file).unwrap());
        let mut copies = vec![configs[0].clone(); rounds];
        let start = time_of(rounds, || {
            block_on(Node::start(copies.pop().unwrap())).unwrap()
        });

        let node = block_on(Node::start(configs[0].clone())).unwrap();
        let api = node.limiter("api").unwrap();
        keys::distinct(10_000)
            .iter()
            .for_each(|key| _ = api.try_check(key));
        let mut changes: Vec<_> = (1..=rounds)
            .rev()
            .map(|nth| configs[nth % 2].clone())
            .collect();
        let reload = time_of(rounds, || node.reload(changes.pop().unwrap()).unwrap());
        let status = time_of(rounds, || node.status());
        let metrics = time_of(rounds, || node.metrics());
        table.row(name, [parse, start, reload, status, metrics].map(time));
    }

    let table = Table::new("Clusters with no keys.", &["Step", "time"]);
    let file = policy("api", "600/min", "");
    table.row(
        "three new nodes are ready",
        [time(time_of(1, || Cluster::start(&file)))],
    );
    let cluster = Cluster::start(&file);
    let leave = time_of(1, || block_on(cluster.node.shutdown()));
    table.row("a node leaves", [time(leave)]);
}

fn policies(count: usize) -> String {
    (0..count)
        .map(|nth| policy(&format!("policy-{nth}"), "600/min", ""))
        .collect()
}

fn overrides(count: usize) -> String {
    let mut toml = "[policy.overrides]\n".to_owned();
    for nth in 0..count {
        let (key, count) = (keys::key(nth), 1000 + nth % 5000);
        writeln!(toml, "{key:?} = {{ limit = \"{count}/min\" }}").unwrap();
    }
    toml
}
