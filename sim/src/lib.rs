//! A deterministic simulator and tuner for Driftgate clusters.
// Until the event loop lands.
#![allow(dead_code)]

mod bound;
pub mod check;
mod faults;
mod fleet;
mod random;
pub mod scenario;
mod simulation;
pub mod trace;
mod traffic;

pub use faults::FaultSpan;
pub use fleet::{MAX_NODES, Node};
pub use scenario::{Scenario, ScenarioError};
pub use simulation::Simulation;
pub use traffic::Arrival;
