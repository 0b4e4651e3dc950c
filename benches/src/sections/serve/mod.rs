//! Each interface of `driftgate serve`, on a node of a running cluster, beside Redis, nginx and
//! handlers that do nothing.

mod load;
mod servers;

use std::process::Command;
use std::time::Duration;

use driftgate_tests::free_address;
pub use servers::EMPTY_HANDLERS;

use self::load::Load;
use crate::Options;
use crate::support::child::Child;
use crate::support::cluster::Cluster;
use crate::support::peers::Rate;
use crate::support::table::{Table, judged, nanos, ratio};
use crate::support::timing::{self, Until, median};
use crate::support::{host, keys};

const IN_FLIGHT: usize = 64;
const TOOLS: [&str; 5] = ["wrk", "h2load", "nginx", "redis-server", "redis-benchmark"];

const ENVOY_FILE: &str = "
domain: edge
descriptors:
  - key: remote_address
    rate_limit: { unit: second, requests_per_unit: 1000000000 }
";

/// The medians of one contender.
#[derive(Clone, Copy)]
struct Figures {
    rate: f64,
    /// The server's, in nanoseconds for each request.
    cpu: f64,
    /// Of one request at a time, in nanoseconds.
    latency: f64,
}

pub fn run(options: &Options) {
    let missing = TOOLS.map(|tool| Command::new(tool).arg("-v").output().err().map(|_| tool));
    let missing: Vec<_> = missing.into_iter().flatten().collect();
    if !missing.is_empty() {
        return println!("\nSkipped: it needs {} on the PATH.", missing.join(", "));
    }
    host::binary();
    let grpc = free_address();
    let toml = Rate::AMPLE.policy("api")
        + "[[rule]]\npolicy = \"api\"\n[envoy]\nfiles = [\"envoy.yaml\"]\n";
    let mut cluster = driftgate_tests::Cluster::builder(3, &toml).prepare();
    let directory = cluster.directory().to_owned();
    std::fs::write(directory.join("envoy.yaml"), ENVOY_FILE).unwrap();
    for (node, listen) in cluster
        .nodes
        .iter_mut()
        .zip([grpc, free_address(), free_address()])
    {
        node.set_env("DRIFTGATE_ENVOY_LISTEN", listen);
    }
    let [hyper, tonic] = [free_address(), free_address()];
    let (empty, (redis, script), nginx) = host::on_core(0, || {
        let empty = Child::spawn(&EMPTY_HANDLERS, [hyper, tonic]);
        cluster.start_all();
        (
            empty,
            servers::redis(&directory),
            servers::nginx(&directory),
        )
    });

    let (http, daemon) = (cluster.nodes[0].http, cluster.nodes[0].pid().unwrap());
    let contenders = [
        ("POST /v1/check", Load::Check(http), daemon),
        (
            "empty hyper, the same request",
            Load::Check(hyper),
            empty.pid(),
        ),
        ("forward-auth", Load::ForwardAuth(http), daemon),
        (
            "empty hyper, the same request",
            Load::ForwardAuth(hyper),
            empty.pid(),
        ),
        ("Envoy RLS", Load::Envoy(grpc), daemon),
        (
            "empty tonic, the same request",
            Load::Envoy(tonic),
            empty.pid(),
        ),
        (
            "GCRA script in Redis",
            Load::Script(redis.address, script),
            redis.pid(),
        ),
        (
            "nginx limit_req",
            Load::ForwardAuth(nginx.address),
            nginx.pid(),
        ),
    ];
    let measure = |(_, load, pid): &(&str, Load, u32)| {
        let before = host::cpu_of(*pid);
        let answered = load.run(&directory, IN_FLIGHT);
        Figures {
            rate: answered.rate,
            cpu: (host::cpu_of(*pid) - before).as_nanos() as f64 / answered.count,
            latency: 1e9 / load.run(&directory, 1).rate,
        }
    };
    let round = |_| host::on_core(1, || contenders.each_ref().map(measure));
    let rounds: Vec<_> = (0..options.rounds()).map(round).collect();
    let figures: [Figures; 8] = std::array::from_fn(|nth| Figures {
        rate: median(rounds.iter().map(|round| round[nth].rate)),
        cpu: median(rounds.iter().map(|round| round[nth].cpu)),
        latency: median(rounds.iter().map(|round| round[nth].latency)),
    });

    let table = Table::new(
        "Each server on one core and its load on another, with 64 requests in flight \
         on one allowed key. The round trip is that of one request at a time.",
        &[
            "Interface",
            "requests/s",
            "server CPU",
            "round trip",
            "empty ≥ 0.9",
            "Redis ≥ 1",
            "nginx ≥ 1",
        ],
    );
    let [.., redis, nginx] = figures;
    for (nth, ((name, ..), own)) in contenders.iter().zip(figures).enumerate() {
        let mut cells = vec![
            format!("{:.0}", own.rate),
            nanos(own.cpu),
            nanos(own.latency),
        ];
        if contenders[nth].2 == daemon {
            let peers = [(figures[nth + 1], 0.9), (redis, 1.0), (nginx, 1.0)];
            cells.extend(peers.map(|(peer, target)| ratio(own.rate / peer.rate, target)));
        }
        table.row(name, cells);
    }
    compare_embedded(redis.latency);
}

fn compare_embedded(redis: f64) {
    let cluster = Cluster::start(&Rate::AMPLE.policy("api"));
    let (api, until) = (
        cluster.limiter("api"),
        Until::Elapsed(Duration::from_millis(300)),
    );
    let embedded = timing::measure(&timing::check(&api), &keys::hot(), 1, until, || ()).wall;
    let table = Table::new("One decision.", &["Case", "embedded", "Redis", "≥ 1,000"]);
    let times = redis / embedded;
    let times = judged(format!("{times:.0}×"), times >= 1000.0);
    table.row(
        "one key, one caller",
        [nanos(embedded), nanos(redis), times],
    );
}
