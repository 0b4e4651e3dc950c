//! The scenarios that ship inside the binary.

/// A scenario that runs by its name alone.
#[derive(Clone, Copy, Debug)]
pub struct Ready {
    /// Its name.
    pub name: &'static str,
    /// Its file.
    pub text: &'static str,
}

impl Ready {
    /// What it shows: the comment on its first line.
    pub fn summary(&self) -> &'static str {
        let first = self.text.lines().next().unwrap_or_default();
        first.trim_start_matches(['#', ' '])
    }
}

macro_rules! ready {
    ($($name:literal),+) => {
        &[$(Ready {
            name: $name,
            text: include_str!(concat!("../../scenarios/", $name, ".toml")),
        }),+]
    };
}

/// The ready scenarios.
pub const READY: &[Ready] = ready![
    "skew",
    "lag",
    "failover",
    "partition",
    "hot-key",
    "retry-storm",
    "rolling-restart"
];
