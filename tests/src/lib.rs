//! Support for tests that run real `driftgate` processes on loopback.

mod cluster;
mod daemon;
mod host;
mod relay;
mod wall_clock;

pub use cluster::{Cluster, ClusterBuilder};
pub use daemon::{Daemon, HttpClient, Reply};
pub use host::{binary, free_address, free_port, wait_until};
pub use relay::{Link, Relay};
pub use rustix::process::Signal;
pub use wall_clock::WallClock;

/// The manual's examples run here, since a published crate cannot reach outside its own package.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;

    #[doc = include_str!("../../docs/configuration.md")]
    struct Configuration;

    #[doc = include_str!("../../docs/http.md")]
    struct Http;
}
