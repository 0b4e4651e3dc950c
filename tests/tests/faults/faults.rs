//! What the harness does to the cluster. The sleeps here are the lengths of the faults.

use std::{thread::sleep, time::Duration};

use driftgate_tests::{Link, Signal, wait_until};

use crate::fleet::{DRIFT_WINDOW, FAILOVER_AFTER, Fleet, NODES, healthy};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Crash,
    CrashLoop,
    Pause,
    RollingRestart,
    Partition,
    OneWayPartition,
    DelayAndLoss,
    NewAddress,
    DnsFailure,
    ClockStep,
}

impl Fault {
    pub const WITHOUT_TOOLS: [Self; 9] = [
        Self::DelayAndLoss,
        Self::Pause,
        Self::Partition,
        Self::OneWayPartition,
        Self::Crash,
        Self::CrashLoop,
        Self::RollingRestart,
        Self::NewAddress,
        Self::DnsFailure,
    ];

    pub fn inflict(self, fleet: &mut Fleet, random: &mut fastrand::Rng) {
        let victim = random.usize(..NODES);
        let past_failover = FAILOVER_AFTER + DRIFT_WINDOW * 2;
        match self {
            Self::Crash => fleet.episode(1, 1, |fleet| {
                fleet.cluster.nodes[victim].kill();
                sleep(past_failover);
                fleet.cluster.nodes[victim].spawn();
            }),
            Self::CrashLoop => fleet.episode(4, 1, |fleet| {
                for _ in 0..4 {
                    fleet.cluster.nodes[victim].kill();
                    fleet.cluster.nodes[victim].spawn();
                    sleep(Duration::from_millis(random.u64(50..900)));
                }
            }),
            Self::Pause => fleet.episode(0, 1, |fleet| {
                fleet.cluster.nodes[victim].signal(Signal::STOP);
                sleep(DRIFT_WINDOW * random.u32(2..7));
                fleet.cluster.nodes[victim].signal(Signal::CONT);
            }),
            Self::RollingRestart => {
                for index in 0..NODES {
                    fleet.episode(2, 0, |fleet| {
                        assert!(fleet.cluster.nodes[index].terminate().success());
                        fleet.cluster.nodes[index].spawn();
                    });
                }
            }
            Self::Partition => fleet.episode(0, 2, |fleet| {
                let apart = move |node| node == victim || node == (victim + 1) % NODES;
                cut(fleet, move |from, to| apart(from) != apart(to));
                sleep(past_failover);
            }),
            Self::OneWayPartition => fleet.episode(0, 1, |fleet| {
                let deaf = random.bool();
                cut(fleet, move |from, to| {
                    victim == if deaf { to } else { from }
                });
                sleep(past_failover);
            }),
            Self::DelayAndLoss => fleet.episode(0, 0, |fleet| {
                fleet.relay.set_links(|from, to| match healthy(from, to) {
                    near if near.delay.is_zero() => near,
                    _ => Link {
                        delay: Duration::from_millis(100),
                        loss: 0.2,
                    },
                });
                sleep(past_failover);
            }),
            Self::NewAddress => fleet.episode(1, 1, |fleet| {
                let node = &mut fleet.cluster.nodes[victim];
                node.kill();
                fleet.relay.readdress(victim, node);
                node.set_env("DRIFTGATE_CLUSTER_SEEDS", fleet.relay.seeds());
                node.spawn();
            }),
            Self::DnsFailure => fleet.episode(1, 1, |fleet| {
                // The label is too long for a DNS query, so the lookup fails on this machine.
                let name = format!("{}.invalid:7946", "x".repeat(64));
                let node = &mut fleet.cluster.nodes[victim];
                node.kill();
                node.set_env("DRIFTGATE_CLUSTER_SEEDS", name);
                node.set_env("DRIFTGATE_CLUSTER_EXPECTED_NODES", NODES);
                node.start();
                wait_until("the node reports its seed", || {
                    node.status().to_string().contains("seed_unresolved")
                });
                node.set_env("DRIFTGATE_CLUSTER_SEEDS", fleet.relay.seeds());
            }),
            Self::ClockStep => fleet.episode(0, 0, |fleet| {
                for hours in [8, -8, 0] {
                    fleet.clocks[victim].set_hours(hours);
                    sleep(DRIFT_WINDOW * 2);
                }
            }),
        }
    }
}

fn cut(fleet: &Fleet, is_cut: impl Fn(usize, usize) -> bool + Send + 'static) {
    fleet
        .relay
        .set_links(move |from, to| match is_cut(from, to) {
            true => Link::CUT,
            false => healthy(from, to),
        });
}
