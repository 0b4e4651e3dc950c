//! A peer-to-peer rate limiter with a bounded overshoot and no central store.

#[cfg(feature = "client")]
pub mod client;
