//! A `[[fault]]` table.

use std::time::Duration;

use driftgate_crdt::text::{Percent, Span, parse_duration};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{is_default, keyword};

/// Something that goes wrong for a while.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    /// What happens.
    #[serde(deserialize_with = "keyword")]
    pub kind: FaultKind,
    /// The regions or nodes that it happens to. The default, where it makes sense, is all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    /// When it begins.
    #[serde(default)]
    pub at: Span,
    /// When it ends. The default is never.
    pub until: Option<Span>,
    /// Limits a network fault to the links between `nodes` and these. For a failover, where the
    /// traffic moves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<String>,
    /// Which messages of `nodes` a network fault affects.
    #[serde(
        default,
        deserialize_with = "keyword",
        skip_serializing_if = "is_default"
    )]
    pub direction: Direction,
    /// The delay that `lag` adds to each message, and the most that `reorder` adds.
    pub delay: Option<Span>,
    /// How much the delay of `lag` varies, either way.
    pub jitter: Option<Percent>,
    /// The share of messages that `loss` drops.
    pub loss: Option<Percent>,
    /// The share of messages that `duplicate` delivers twice.
    pub duplicate: Option<Percent>,
    /// How far `skew` steps the wall clock, in nanoseconds; written as `"-8h"`.
    #[serde(
        default,
        deserialize_with = "read_offset",
        serialize_with = "write_offset",
        skip_serializing_if = "Option::is_none"
    )]
    pub offset: Option<i64>,
    /// How much faster `skew` makes the node's clocks run.
    pub rate: Option<Percent>,
    /// The steps in which `skew` makes the request path's cheap clock tick.
    pub tick: Option<Span>,
    /// How long after one node a rolling `restart` turns to the next.
    pub every: Option<Span>,
    /// How long each node of a rolling `restart` is away.
    pub downtime: Option<Span>,
}

impl Fault {
    /// A fault that lasts from `at` to `until`, with none of the keys particular to its kind.
    pub fn new(kind: FaultKind, nodes: Vec<String>, at: Duration, until: Option<Duration>) -> Self {
        Self {
            kind,
            nodes,
            at: Span(at),
            until: until.map(Span),
            peers: Vec::new(),
            direction: Direction::Both,
            delay: None,
            jitter: None,
            loss: None,
            duplicate: None,
            offset: None,
            rate: None,
            tick: None,
            every: None,
            downtime: None,
        }
    }
}

/// The kinds of fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FaultKind {
    /// No message passes between the nodes and the rest.
    Partition,
    /// The nodes die without a word, and start afresh at `until`.
    Crash,
    /// The nodes freeze. Their requests and messages queue up.
    Pause,
    /// Their messages take longer.
    Lag,
    /// Some of their messages are lost.
    Loss,
    /// Their clocks are wrong.
    Skew,
    /// Some of their messages arrive twice.
    Duplicate,
    /// Their messages overtake each other.
    Reorder,
    /// The nodes are not part of the cluster until `at`.
    Join,
    /// The nodes shut down cleanly, and start afresh at `until`.
    Leave,
    /// The nodes shut down cleanly and start afresh, one after another.
    Restart,
    /// The nodes crash, and their traffic is spread over `peers` or all the rest.
    Failover,
}

impl FaultKind {
    /// The kind as it is written.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// Which messages a network fault affects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    /// Those that the nodes send or receive.
    #[default]
    Both,
    /// Those that they receive.
    In,
    /// Those that they send.
    Out,
}

fn read_offset<'de, D: Deserializer<'de>>(from: D) -> Result<Option<i64>, D::Error> {
    let text = String::deserialize(from)?;
    let text = text.trim();
    let (sign, size) = match text.strip_prefix(['-', '\u{2212}']) {
        Some(size) => (-1, size),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    };
    let size = parse_duration(size).map_err(de::Error::custom)?;
    Ok(Some(sign * size.as_nanos() as i64))
}

fn write_offset<S: Serializer>(offset: &Option<i64>, to: S) -> Result<S::Ok, S::Error> {
    let offset = offset.unwrap_or(0);
    let sign = if offset < 0 { '-' } else { '+' };
    let size = Span(Duration::from_nanos(offset.unsigned_abs()));
    to.collect_str(&format_args!("{sign}{size}"))
}
