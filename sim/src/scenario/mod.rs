//! A scenario as it is written: a fleet, its policies, its traffic and its faults.
//!
//! These types are plain data. [`Simulation::new`] checks that they make sense together.

mod error;
mod fault;
mod ready;
mod traffic;

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use driftgate_crdt::text::{Percent, Span};
use driftgate_crdt::{OnPartition, PolicySpec, Settings};
use serde::de::{DeserializeOwned, IntoDeserializer};
use serde::{Deserialize, Deserializer, Serialize};

pub(crate) use self::error::Place;
pub use self::error::ScenarioError;
pub use self::fault::{Direction, Fault, FaultKind};
pub use self::ready::{READY, Ready};
pub use self::traffic::{Also, Arrivals, Load, Retry, Route, Traffic};
use crate::Simulation;
use crate::trace::Trace;

/// The largest scenario file, in bytes.
const MAX_FILE: u64 = 16 << 20;

/// Everything that a run depends on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scenario {
    /// Decides every random draw.
    pub seed: u64,
    /// How long traffic arrives. The default is the length of the longest trace.
    pub duration: Option<Span>,
    /// The settings of the protocol.
    #[serde(skip_serializing_if = "is_default")]
    pub cluster: ClusterSettings,
    /// The network inside a region, and the defaults for links.
    pub network: Network,
    /// The fleet.
    #[serde(rename = "region")]
    pub regions: Vec<Region>,
    /// The network between regions.
    #[serde(rename = "link", skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<Link>,
    /// The limits, as in a node's file.
    #[serde(rename = "policy")]
    pub policies: Vec<PolicySpec>,
    /// The requests.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub traffic: Vec<Traffic>,
    /// What goes wrong.
    #[serde(rename = "fault", skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<Fault>,
}

impl Scenario {
    /// Reads a scenario file and its traces, whose paths are relative to it.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ScenarioError> {
        let path = path.as_ref();
        let read = || {
            let mut text = String::new();
            File::open(path)
                .and_then(|file| file.take(MAX_FILE + 1).read_to_string(&mut text))
                .map_err(|error| ScenarioError::new(format!("cannot be read: {error}")))?;
            if text.len() as u64 > MAX_FILE {
                return Err(ScenarioError::new(
                    "a scenario is at most 16 MiB; requests go in a trace",
                ));
            }
            Self::parse_in(&text, path.parent().unwrap_or(Path::new("")))
        };
        read().map_err(|error| error.in_file(path.display()))
    }

    /// Loads a file or, if there is none at that path, the [ready scenario](READY) of that name.
    pub fn open(name: impl AsRef<Path>) -> Result<Self, ScenarioError> {
        let path = name.as_ref();
        match READY.iter().find(|ready| path == Path::new(ready.name)) {
            Some(ready) if !path.is_file() => Self::parse(ready.text),
            None if !path.exists() => {
                let names: Vec<_> = READY.iter().map(|ready| ready.name).collect();
                let cause = format!(
                    "no such file, nor one of the ready scenarios ({})",
                    names.join(", ")
                );
                Err(ScenarioError::new(cause).in_file(path.display()))
            }
            _ => Self::load(path),
        }
    }

    /// Reads a scenario from text. Its traces are relative to the working directory.
    pub fn parse(text: &str) -> Result<Self, ScenarioError> {
        Self::parse_in(text, Path::new(""))
    }

    fn parse_in(text: &str, directory: &Path) -> Result<Self, ScenarioError> {
        let mut scenario: Self =
            toml::from_str(text).map_err(|error| ScenarioError::from_toml(&error, text))?;
        for (index, traffic) in scenario.traffic.iter_mut().enumerate() {
            if let Some(path) = &traffic.trace {
                let place = Place::nth("traffic", index).key("trace");
                let trace = Trace::read(&directory.join(path), &traffic.columns)
                    .map_err(|error| place.error(error).within(text))?;
                traffic.loaded = Some(Arc::new(trace));
            }
        }
        Simulation::new(&scenario).map_err(|error| error.within(text))?;
        Ok(scenario)
    }

    /// The scenario as a file.
    pub fn to_toml(&self) -> Result<String, ScenarioError> {
        toml::to_string(self).map_err(ScenarioError::new)
    }
}

/// The `[cluster]` table. What it leaves out has the node's default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClusterSettings {
    /// See [`Settings::drift_window`].
    pub drift_window: Option<Span>,
    /// See [`Settings::on_partition`].
    pub on_partition: Option<OnPartition>,
    /// See [`Settings::failover_after`].
    pub failover_after: Option<Span>,
    /// See [`Settings::forget_after`].
    pub forget_after: Option<Span>,
    /// See [`Settings::expected_nodes`].
    pub expected_nodes: Option<usize>,
    /// See [`Settings::max_keys`].
    pub max_keys: Option<usize>,
    /// See [`Settings::max_waiters`].
    pub max_waiters: Option<usize>,
}

impl ClusterSettings {
    /// The settings with their defaults filled in.
    pub fn resolve(&self) -> Settings {
        let usual = Settings::default();
        let span = |written: Option<Span>, usual| written.map_or(usual, |span| span.0);
        Settings {
            drift_window: span(self.drift_window, usual.drift_window),
            on_partition: self.on_partition.unwrap_or(usual.on_partition),
            failover_after: span(self.failover_after, usual.failover_after),
            forget_after: span(self.forget_after, usual.forget_after),
            expected_nodes: self.expected_nodes.unwrap_or(usual.expected_nodes),
            max_keys: self.max_keys.unwrap_or(usual.max_keys),
            max_waiters: self.max_waiters.unwrap_or(usual.max_waiters),
        }
    }
}

/// A `[[region]]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Region {
    /// Its name. Its nodes are `name-0`, `name-1` and so on.
    pub name: String,
    /// How many nodes it has, counting those that join later.
    pub nodes: usize,
}

/// The `[network]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    /// The one-way delay.
    pub delay: Span,
    /// How much each message's delay varies, either way.
    pub jitter: Percent,
    /// The share of messages lost.
    #[serde(skip_serializing_if = "is_default")]
    pub loss: Percent,
    /// The share of messages that arrive twice.
    #[serde(skip_serializing_if = "is_default")]
    pub duplicate: Percent,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            delay: Span(Duration::from_millis(1)),
            jitter: Percent::from_fraction(0.1),
            loss: Percent::default(),
            duplicate: Percent::default(),
        }
    }
}

/// A `[[link]]` table. What it leaves out is as in [`Network`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    /// The two regions, or nodes.
    pub between: Vec<String>,
    /// The one-way delay.
    pub delay: Option<Span>,
    /// How much each message's delay varies, either way.
    pub jitter: Option<Percent>,
    /// The share of messages lost.
    pub loss: Option<Percent>,
    /// The share of messages that arrive twice.
    pub duplicate: Option<Percent>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Reads an enum's keyword in either letter case, and with `_` or a space for `-`.
fn keyword<'de, D: Deserializer<'de>, T: DeserializeOwned>(from: D) -> Result<T, D::Error> {
    let word = String::deserialize(from)?;
    T::deserialize(
        word.trim()
            .to_lowercase()
            .replace(['_', ' '], "-")
            .into_deserializer(),
    )
}
