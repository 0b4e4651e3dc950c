//! A peer-to-peer rate limiter with a bounded overshoot and no central store.
//!
//! Each process embeds a [`Node`], and checks requests against its own memory through a
//! [`Limiter`]. Nodes with a `[cluster]` in their [`Config`] find each other, and hold one limit
//! between them.
//!
//! ```no_run
//! # async fn example() -> Result<(), driftgate::Error> {
//! let node = driftgate::Node::start(driftgate::Config::load("driftgate.toml")?).await?;
//! let api = node.limiter("api")?;
//! let decision = api.check("alice").await;
//! if !decision.is_allowed() {
//!     println!("come back in {:?}", decision.retry_after());
//! }
//!
//! node.shutdown().await;
//! # Ok(())
//! # }
//! ```

mod charge;
#[cfg(feature = "client")]
pub mod client;
mod clock;
mod config;
mod core;
mod decision;
mod driver;
mod error;
mod events;
#[cfg(feature = "layer")]
pub mod http;
mod in_force;
mod limiter;
mod metrics;
mod net;
mod node;
mod reload;
mod state;
mod status;
mod trim;

pub use charge::Charge;
pub use config::{
    Certificates, ClusterConfig, Config, ConfigBuilder, ConfigError, EnvoyConfig, NodeConfig,
    Secret, ServeConfig,
};
pub use decision::{Decision, Decisions};
pub use driftgate_crdt::{
    Algorithm, KeyReport, Limit, MAX_KEY_LEN, OnPartition, Overshoot, PolicySpec, QuotaSpec,
    Refusal, Unit, text::Span,
};
pub use error::Error;
pub use limiter::Limiter;
pub use node::Node;
pub use reload::Reloaded;
pub use status::{Degraded, KeyQuota, KeyStatus, Member, PolicyStatus, RefusedKey, Status};
