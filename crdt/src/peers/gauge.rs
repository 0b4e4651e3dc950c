//! Measuring the path to a peer from the frames that cross it anyway.

use std::time::Duration;

use crate::time::Instant;

/// Over about how many frames loss is averaged.
const LOSS_MEMORY: f64 = 200.0;
/// Well within the time in which stamps wrap.
const LONGEST_REORDERING: Duration = Duration::from_secs(600);

/// The round trip and the loss of one link.
#[derive(Default)]
pub(super) struct Gauge {
    round_trip: Option<Duration>,
    /// Follows from the round trip, and is read far more often than that changes.
    patience: Duration,
    /// The peer's newest stamp, and when it came.
    stamp: Option<(u32, Instant)>,
    newest_serial: Option<u16>,
    frames_sent: f64,
    frames_seen: f64,
}

pub(super) fn stamp(now: Instant) -> u32 {
    (now.as_nanos() / 1000) as u32
}

impl Gauge {
    pub(super) fn round_trip(&self) -> Option<Duration> {
        self.round_trip
    }

    pub(super) fn patience(&self) -> Duration {
        self.patience + Duration::from_millis(15)
    }

    /// The peer's stamp moved on by the time that it was held, which is its clock one way ago.
    /// A stamp held for longer than `most` would mostly measure the clocks' rates.
    pub(super) fn echo(&self, now: Instant, most: Duration) -> Option<u32> {
        let (theirs, at) = self.stamp.filter(|&(_, at)| now.since(at) <= most)?;
        Some(theirs.wrapping_add(stamp(now).wrapping_sub(stamp(at))))
    }

    /// Takes in a frame, and estimates how long it travelled.
    pub(super) fn receive(
        &mut self,
        serial: u16,
        theirs: u32,
        echo: Option<u32>,
        now: Instant,
    ) -> Duration {
        let ahead = self
            .newest_serial
            .map_or(1, |newest| serial.wrapping_sub(newest) as i16);
        // The stamp tells, because serials start again when the peer makes a new link.
        let later = |(known, at): (u32, Instant)| {
            theirs.wrapping_sub(known) as i32 > 0 || now.since(at) > LONGEST_REORDERING
        };
        if self.stamp.is_none_or(later)
            || (ahead > 0 && self.stamp.is_some_and(|(known, _)| known == theirs))
        {
            self.newest_serial = Some(serial);
            self.stamp = Some((theirs, now));
            // A long run of losses is an outage, and says nothing of the next frame.
            self.frames_sent += f64::from(ahead.clamp(1, 8));
        }
        self.frames_seen += f64::from(u8::from(ahead != 0));
        let fade = LOSS_MEMORY / (LOSS_MEMORY + 1.0);
        (self.frames_sent, self.frames_seen) = (self.frames_sent * fade, self.frames_seen * fade);

        let Some(echo) = echo else {
            return self.round_trip.unwrap_or_default() / 2;
        };
        let sample = Duration::from_micros((stamp(now).wrapping_sub(echo) as i32).max(0) as u64);
        let usual = self.round_trip.unwrap_or(sample);
        // One frame that sat through a pause must not make the peer look far for long.
        let capped = sample.min(usual * 2 + Duration::from_millis(200));
        let round_trip = if sample < usual {
            (usual + sample) / 2
        } else {
            (usual * 3 + capped) / 4
        };
        (self.round_trip, self.patience) = (Some(round_trip), round_trip * 5 / 4);
        sample - usual.min(sample) / 2
    }

    /// The fraction of the peer's frames that is lost.
    pub(super) fn loss(&self) -> f64 {
        ((self.frames_sent - self.frames_seen) / self.frames_sent.max(8.0)).clamp(0.0, 1.0)
    }
}
