//! The Driftgate protocol as a sans-IO state machine: no clock, no sockets, no threads and no
//! randomness of its own. The `driftgate` crate runs it over QUIC, and `driftgate-sim` runs the
//! same code in simulated time.
//!
//! A node is a [`Table`], which any thread checks requests against, and an [`Engine`], which one
//! driver feeds with time and frames.
//!
//! ```
//! use driftgate_crdt::{Engine, Instant, Policies, PolicySpec, Settings, Setup};
//!
//! let setup = Setup {
//!     name: "a".into(),
//!     region: "eu".into(),
//!     incarnation: 1,
//!     seed: 7,
//!     settings: Settings::default(),
//!     policies: Policies::new(vec![PolicySpec::new("login", "2/min".parse()?)])?,
//!     clustered: false,
//!     sharded: false,
//!     unix_time: Default::default(),
//! };
//! let now = Instant::ZERO;
//! let engine = Engine::new(setup, now);
//! let login = engine.table().policy_id("login", None).unwrap();
//!
//! let check = || engine.table().try_check(&now, login, "alice", 1).unwrap();
//! assert!(check().is_allowed() && check().is_allowed());
//! assert_eq!(check().retry_after().unwrap().as_secs(), 30);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod amount;
mod counter;
mod engine;
mod ids;
mod loans;
mod members;
mod peers;
mod policy;
mod settings;
mod table;
pub mod text;
mod time;
mod verdict;
mod wire;

#[cfg(feature = "flaws")]
pub use engine::Flaw;
pub use engine::{Degraded, Engine, Event, MemberStatus, Setup, Status, Ticket, TooManyPolicies};
pub use ids::{NodeId, PolicyId};
pub use loans::LoanTotals;
pub use peers::Transmit;
pub use policy::{
    Algorithm, Limit, MAX_KEY_LEN, MAX_NAME_LEN, MAX_POLICIES, MAX_TOKENS, Overshoot, Policies,
    Policy, PolicyError, PolicySpec, Quota, QuotaSpec, Unit,
};
pub use settings::{MAX_MEMBERS, OnPartition, Settings, SettingsError};
pub use table::{KeyReport, PolicyCounts, RefusedKey, SavedKey, Table, TableStats};
pub use time::{COARSE_STEP, Clock, Instant};
pub use verdict::{Charge, Claim, Refusal, Verdict, Verdicts};
pub use wire::{MAX_FRAME, WIRE_VERSION, WireError};
