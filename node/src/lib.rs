//! A peer-to-peer rate limiter with a bounded overshoot and no central store.

#[cfg(feature = "client")]
pub mod client;
mod config;
mod net;

pub use config::{
    Certificates, ClusterConfig, Config, ConfigBuilder, ConfigError, NodeConfig, Secret,
};
pub use driftgate_crdt::{
    Algorithm, Limit, OnPartition, Overshoot, PolicySpec, QuotaSpec, Unit, text::Span,
};
