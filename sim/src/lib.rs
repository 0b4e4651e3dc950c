//! A deterministic simulator and tuner for Driftgate clusters.
//!
//! The simulator drives the real protocol, through its real wire codec, on a simulated network.
//! The same scenario and seed give the same result in any process.
//!
//! ```
//! use driftgate_sim::{Scenario, Simulation};
//!
//! let scenario = Scenario::parse(r#"
//!     duration = "20s"
//!     region = [{ name = "us", nodes = 2 }, { name = "eu", nodes = 2 }]
//!     link = [{ between = ["us", "eu"], delay = "40ms" }]
//!     policy = [{ name = "api", limit = "100/s" }]
//!     traffic = [{ rate = "1000/s", arrivals = "poisson" }]
//!     fault = [{ kind = "partition", nodes = ["eu"], at = "5s", until = "10s" }]
//! "#)?;
//! let summary = Simulation::new(&scenario)?.run();
//! assert!(summary.within_bound());
//! assert!(summary.measures.overshoot() <= 0.1);
//! # Ok::<(), driftgate_sim::ScenarioError>(())
//! ```

mod bound;
pub mod check;
mod cluster;
pub mod compare;
mod faults;
mod fleet;
mod queue;
mod random;
pub mod report;
mod run;
pub mod scenario;
mod simulation;
pub mod swarm;
pub mod targets;
pub mod trace;
mod traffic;
pub mod tune;

pub use cluster::{Cluster, Sent, Volume};
pub use faults::FaultSpan;
pub use fleet::{MAX_NODES, Node};
pub use run::{BoundTerm, Chatter, Decided, DecisionWriter, Drift, Sample, Series, Summary};
pub use scenario::{Scenario, ScenarioError};
pub use simulation::Simulation;
pub use traffic::Arrival;
