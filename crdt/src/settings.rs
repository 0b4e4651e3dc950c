//! The settings of the protocol, which a node's file and a scenario share.

use std::time::Duration;

use crate::text::keywords;

/// The most members that a cluster takes.
pub const MAX_MEMBERS: usize = 2048;

/// What a node does about members that have gone silent. A crash and a partition look alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum OnPartition {
    /// A side with at least half of the members takes over the silent shares; a smaller side
    /// keeps serving its own.
    #[default]
    Majority,
    /// Fail closed: silent shares stay unused.
    Hold,
    /// Fail open: every side takes the whole limit.
    Open,
}

keywords!(
    OnPartition,
    "one of majority, hold and open",
    Majority = "majority",
    Hold = "hold",
    Open = "open"
);

/// The settings of the protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The longest that a loan lives, and that a connected node's view lags.
    pub drift_window: Duration,
    /// What to do about silent members.
    pub on_partition: OnPartition,
    /// How long a member is silent before `on_partition` applies.
    pub failover_after: Duration,
    /// How long a member is silent before a side that took over its share forgets it.
    pub forget_after: Duration,
    /// How many members to assume until the node has met them.
    pub expected_nodes: usize,
    /// The most keys that a node tracks.
    pub max_keys: usize,
    /// The most checks that wait for a loan at once. More are refused without waiting.
    pub max_waiters: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            drift_window: Duration::from_secs(1),
            on_partition: OnPartition::default(),
            failover_after: Duration::from_secs(10),
            forget_after: Duration::from_secs(15 * 60),
            expected_nodes: 1,
            max_keys: 2_000_000,
            max_waiters: 100_000,
        }
    }
}

/// A setting that the protocol cannot work with.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{field}` {reason}")]
pub struct SettingsError {
    /// The setting.
    pub field: &'static str,
    /// What would be right.
    pub reason: &'static str,
}

impl Settings {
    /// Checks each setting, and that they fit each other.
    pub fn validate(&self) -> Result<(), SettingsError> {
        let windows = Duration::from_millis(10)..=Duration::from_secs(60);
        let rules = [
            (
                windows.contains(&self.drift_window),
                "drift_window",
                "must be from 10ms to 60s",
            ),
            (
                self.failover_after >= self.drift_window * 2,
                "failover_after",
                "must be at least twice `drift_window`, so that a silent node's loans have ended",
            ),
            (
                self.forget_after >= self.failover_after,
                "forget_after",
                "must be at least `failover_after`",
            ),
            (
                (1..=MAX_MEMBERS).contains(&self.expected_nodes),
                "expected_nodes",
                "must be from 1 to 2048",
            ),
            (
                (1..=1_000_000_000).contains(&self.max_keys),
                "max_keys",
                "must be from 1 to 1000000000",
            ),
        ];
        match rules.into_iter().find(|(holds, ..)| !holds) {
            Some((_, field, reason)) => Err(SettingsError { field, reason }),
            None => Ok(()),
        }
    }
}
