//! The Driftgate protocol as a sans-IO state machine.
#![allow(dead_code)]

mod amount;
mod policy;
mod settings;
pub mod text;
mod time;

pub use policy::{
    Algorithm, Limit, MAX_KEY_LEN, MAX_NAME_LEN, MAX_POLICIES, MAX_TOKENS, Overshoot, Policies,
    Policy, PolicyError, PolicySpec, Quota, QuotaSpec, Unit,
};
pub use settings::{MAX_MEMBERS, OnPartition, Settings, SettingsError};
pub use time::{COARSE_STEP, Clock, Instant};
