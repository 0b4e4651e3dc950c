//! The daemon's three interfaces, on a node of a running cluster, beside their peers.
//!
//! `cargo build --release && cargo bench -p driftgate-benches --bench serving`
//!
//! Needs Linux, `redis-server` and `nginx`. Everything runs on loopback. The load generator shares
//! the machine, so the server's own CPU time is reported beside the rate.

mod load;
mod servers;

use std::time::Duration;

use load::{Load, Measured};
use servers::Servers;

const ROUNDS: usize = 5;
const RUN: Duration = Duration::from_secs(if cfg!(debug_assertions) { 0 } else { 1 });

fn main() {
    if servers::act_as_empty_handler() {
        return;
    }
    let servers = Servers::start();
    let (check, forward_auth) = (Load::check(), Load::forward_auth());
    let gcra = Load::gcra(&servers.script);
    // Each interface, followed by its peers.
    let groups = [
        vec![
            ("POST /v1/check", servers.daemon, &check),
            ("empty hyper handler", servers.hyper, &check),
            ("GCRA script in Redis", servers.redis, &gcra),
        ],
        vec![
            ("forward-auth", servers.daemon, &forward_auth),
            ("empty hyper handler", servers.hyper, &forward_auth),
            ("nginx limit_req", servers.nginx, &forward_auth),
        ],
        vec![
            ("Envoy RLS", servers.daemon_grpc, &Load::Grpc),
            ("empty tonic handler", servers.tonic, &Load::Grpc),
        ],
    ];

    println!(
        "{:24}{:>12}{:>12}{:>14}{:>12}",
        "", "requests/s", "ours / it", "CPU µs each", "it / ours"
    );
    for group in groups {
        let mut runs = vec![Vec::new(); group.len()];
        // In turns, so that a change in the machine's other load falls on all alike.
        for _ in 0..ROUNDS {
            for ((_, server, load), runs) in group.iter().zip(&mut runs) {
                runs.push(load.measure(*server, RUN));
            }
        }
        let medians: Vec<_> = runs.iter().map(|runs| Measured::median(runs)).collect();
        let ours = medians[0];
        for ((name, ..), Measured { rate, cpu }) in group.iter().zip(medians) {
            let (faster, cheaper) = (ours.rate / rate, cpu / ours.cpu);
            println!(
                "{name:24}{rate:>12.0}{faster:>12.2}{:>14.2}{cheaper:>12.2}",
                cpu * 1e6
            );
        }
        println!();
    }
}
