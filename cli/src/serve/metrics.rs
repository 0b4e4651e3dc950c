//! The daemon's own metrics, beside the node's.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::Daemon;

/// Why a caller was turned away without a decision.
#[derive(Clone, Copy)]
pub enum Rejected {
    Connections,
    Reservations,
    Slow,
    Oversized,
    Malformed,
    Token,
}

const REASONS: [&str; 6] = [
    "connections",
    "reservations",
    "slow",
    "oversized",
    "malformed",
    "token",
];

pub struct Metrics {
    registry: Registry,
    pub connections: Gauge,
    reservations: Gauge,
    rejected: [Counter; REASONS.len()],
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("driftgate");
        let mut gauge = |name, help| {
            let gauge = Gauge::default();
            registry.register(name, help, gauge.clone());
            gauge
        };
        let connections = gauge("connections", "Open HTTP and gRPC connections");
        let reservations = gauge(
            "reservations",
            "Reservations and permits that callers have not ended",
        );

        let family = Family::<[(&str, &str); 1], Counter>::default();
        let rejected = REASONS.map(|reason| family.get_or_create_owned(&[("reason", reason)]));
        registry.register(
            "requests_rejected",
            "Requests turned away without a decision",
            family,
        );
        Self {
            registry,
            connections,
            reservations,
            rejected,
        }
    }

    pub fn count(&self, reason: Rejected) {
        self.rejected[reason as usize].inc();
    }
}

/// Every metric, in Prometheus's text format.
pub fn encode(daemon: &Daemon) -> String {
    let metrics = &daemon.metrics;
    metrics
        .reservations
        .set(daemon.reservations.len().try_into().unwrap_or(i64::MAX));
    let mut text = daemon.node.metrics();
    prometheus_client::encoding::prometheus_text::encode(&mut text, &metrics.registry)
        .expect("writing to a string cannot fail");
    text
}
