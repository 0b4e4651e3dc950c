//! A well-behaved client: reqwest middleware that retries when it is told to and no sooner.
//!
//! It works against any server that sends `Retry-After` or the RateLimit fields, not only against
//! Driftgate.
//!
//! ```
//! use driftgate::client::{Pace, Retry};
//!
//! let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
//!     .with(Retry::default())
//!     .with(Pace::default()) // optional, and after `Retry`, so that retries are paced too
//!     .build();
//! ```

mod advice;
mod pace;
mod retry;

pub use advice::{Advice, Allowance};
pub use pace::Pace;
pub use retry::Retry;
