//! Envoy's rate limit service, configured by the YAML files of envoyproxy/ratelimit.

mod build;
mod domains;
pub mod service;
mod yaml;

pub use build::load;
pub use domains::Domains;
