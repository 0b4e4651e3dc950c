//! Reads what the nodes said to each other from their metrics.

use serde::Serialize;

/// What all nodes together have sent.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Chatter {
    pub messages: u64,
    pub bytes: u64,
    pub membership_messages: u64,
    pub membership_bytes: u64,
}

impl Chatter {
    /// `texts` has each node's metrics.
    pub fn sent(texts: &[String]) -> Self {
        let total = |metric: &str, kind: &str| {
            let lines = texts.iter().flat_map(|text| text.lines());
            let samples = lines.filter(|line| {
                line.starts_with(metric) && line.contains("\"sent\"") && line.contains(kind)
            });
            samples
                .filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok())
                .sum()
        };
        let (frames, bytes) = (
            "driftgate_gossip_frames_total",
            "driftgate_gossip_bytes_total",
        );
        Self {
            messages: total(frames, "\"limiter\""),
            bytes: total(bytes, "\"limiter\""),
            membership_messages: total(frames, "\"membership\""),
            membership_bytes: total(bytes, "\"membership\""),
        }
    }

    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            messages: self.messages.saturating_sub(earlier.messages),
            bytes: self.bytes.saturating_sub(earlier.bytes),
            membership_messages: self
                .membership_messages
                .saturating_sub(earlier.membership_messages),
            membership_bytes: self
                .membership_bytes
                .saturating_sub(earlier.membership_bytes),
        }
    }
}
