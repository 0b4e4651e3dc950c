//! Prometheus metrics. No label ever holds a key.

mod meters;

use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::{
    encoding::prometheus_text,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

pub(crate) use self::meters::{Dropped, Kind, Meters};
use crate::{Member, Node, Status, status::CODES};

type Labels = Vec<(&'static str, String)>;

/// One scrape's metrics.
struct Scrape(Registry);

impl Scrape {
    fn counters(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, u64)>,
    ) {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in series {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        let counter = Counter::<u64>::default();
        counter.inc_by(value);
        self.0.register(name, help, counter);
    }

    fn gauges(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Gauge<f64, std::sync::atomic::AtomicU64>>::default();
        for (labels, value) in series {
            family.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, family);
    }

    fn gauge(&mut self, name: &str, help: &str, value: u64) {
        let gauge = Gauge::<i64>::default();
        gauge.set(value as i64);
        self.0.register(name, help, gauge);
    }

    fn policies(&mut self, status: &Status) {
        let decisions = status.policies.iter().flat_map(|policy| {
            let refused = if policy.shadow {
                "shadow_refused"
            } else {
                "refused"
            };
            [("allowed", policy.allowed), (refused, policy.refused)].map(|(outcome, count)| {
                (
                    labels([("policy", &policy.name), ("outcome", outcome)]),
                    count,
                )
            })
        });
        self.counters("decisions", "Charges decided on this node", decisions);
        self.gauge(
            "waiters",
            "Checks that are waiting for a loan",
            status.waiters,
        );
        self.gauge("keys", "Keys in the table", status.keys);
        self.gauge(
            "max_keys",
            "The most keys that the table takes",
            status.max_keys,
        );
        let help = "Keys dropped from a full table before they had refilled";
        self.counter("evictions", help, status.evictions);
    }

    fn members(&mut self, status: &Status) {
        let states = [("live", &status.members), ("silent", &status.silent)];
        let states = states.map(|(state, all)| (labels([("state", state)]), all.len() as f64));
        self.gauges(
            "members",
            "Members of the cluster, this node included",
            states,
        );

        let differing = status.members.iter().filter(|peer| peer.policies_differ);
        let help = "Live members whose policies differ from this node's";
        self.gauge(
            "members_with_other_policies",
            help,
            differing.count() as u64,
        );

        let seconds = |measure: fn(&Member) -> Option<f64>| {
            let peers = status.members.iter().chain(&status.silent);
            peers.filter(|peer| !peer.is_self).filter_map(move |peer| {
                Some((labels([("peer", &peer.name)]), measure(peer)? / 1e3))
            })
        };
        let help = "Age of the latest news from a peer";
        self.gauges("view_lag_seconds", help, seconds(|peer| peer.view_lag_ms));
        let help = "Round trip to a peer";
        self.gauges(
            "round_trip_seconds",
            help,
            seconds(|peer| peer.round_trip_ms),
        );

        let loans = [
            ("borrowed", status.loans_borrowed),
            ("lent", status.loans_lent),
        ];
        let loans = loans.map(|(side, count)| (labels([("side", side)]), count));
        self.counters("loans", "Loans that this node has taken and made", loans);
    }

    fn health(&mut self, status: &Status, meters: &Meters) {
        self.gauge("ready", "Whether the node is ready", status.ready.into());
        let causes = CODES.map(|code| {
            let holds = status.degraded.iter().any(|one| one.code == code);
            (labels([("code", code)]), f64::from(holds))
        });
        self.gauges("degraded", "Whether the node is degraded, by cause", causes);
        let reloads = [
            ("applied", &meters.reloads_applied),
            ("rejected", &meters.reloads_rejected),
        ];
        let reloads = reloads.map(|(outcome, count)| (labels([("outcome", outcome)]), count.get()));
        self.counters("reloads", "Reloads of the configuration", reloads);
        self.gauge(
            "tasks",
            "Tasks on the node's own thread",
            meters.tasks.load(Relaxed),
        );
    }

    fn gossip(&mut self, status: &Status, meters: &Meters) {
        let (mut frames, mut bytes) = (Vec::new(), Vec::new());
        for (direction, traffic) in [("sent", &meters.sent), ("received", &meters.received)] {
            for (index, kind) in Kind::LABELS.into_iter().enumerate() {
                let labels = labels([("direction", direction), ("kind", kind)]);
                frames.push((labels.clone(), traffic.frames[index].get()));
                bytes.push((labels, traffic.bytes[index].get()));
            }
        }
        self.counters("gossip_frames", "Frames exchanged with peers", frames);
        self.counters("gossip_bytes", "Payload exchanged with peers", bytes);
        let help = "Payload of gossip and loans sent to other regions";
        self.counter("cross_region_bytes", help, status.cross_region_bytes);
        let dropped = Dropped::LABELS.into_iter().zip(&meters.dropped);
        let dropped = dropped.map(|(reason, count)| (labels([("reason", reason)]), count.get()));
        self.counters("gossip_dropped", "Frames not sent, or refused", dropped);
    }
}

fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.map(|(name, value)| (name, value.to_owned())).into()
}

impl Node {
    /// The node's metrics in the Prometheus text format, to be served as
    /// `text/plain; version=0.0.4`, alone or after the application's own.
    pub fn metrics(&self) -> String {
        let (status, meters) = (self.status(), &self.core().meters);
        let mut scrape = Scrape(Registry::with_prefix("driftgate"));
        scrape.policies(&status);
        let help = "How long the checks that waited for a loan did so";
        scrape
            .0
            .register("wait_seconds", help, meters.waits.clone());
        scrape.members(&status);
        scrape.gossip(&status, meters);
        scrape.health(&status, meters);
        let mut text = String::new();
        prometheus_text::encode(&mut text, &scrape.0).expect("a string takes any text");
        text
    }
}
