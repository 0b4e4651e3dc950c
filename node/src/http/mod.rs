//! The HTTP contract: rules that say what a request costs, the answer that its client gets, and a
//! tower layer that applies both.
//!
//! ```no_run
//! # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
//! use std::net::SocketAddr;
//!
//! let node = driftgate::Node::start(driftgate::Config::load("driftgate.toml")?).await?;
//! let app = axum::Router::new()
//!     .route("/", axum::routing::get("hello"))
//!     .layer(node.layer());
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
//! axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
//! # Ok(())
//! # }
//! ```

mod address;
mod answer;
mod config;
mod digest;
mod gate;
mod layer;
mod path;
mod recent;
mod request;
mod reservation;
mod rules;
mod stamp;

pub use answer::Answer;
pub use config::{Dialects, HttpConfig, LegacyReset, StampRole};
pub use gate::{Gate, Outcome};
pub use layer::{RateLimit, RateLimitLayer, ResponseBody, ResponseFuture};
pub use request::RequestHead;
pub use reservation::Reservation;
pub use rules::{Rule, RuleError};
pub use stamp::STAMP_HEADER;

#[cfg(test)]
mod tests {
    use proptest::test_runner::{Config, RngSeed};

    /// The same cases on every run.
    pub(super) fn seeded(cases: u32) -> Config {
        Config {
            cases,
            rng_seed: RngSeed::Fixed(429),
            failure_persistence: None,
            ..Config::default()
        }
    }
}
