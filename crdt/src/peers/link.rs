//! What this node knows of one run of one peer, and has to say to it.

use std::time::Duration;

use super::gauge::{Gauge, stamp};
use super::journal::{Delivery, Heard};
use super::parcels::{Inbound, Outbound};
use super::{Haste, Transmit};
use crate::ids::{NodeId, Run};
use crate::time::Instant;
use crate::wire::{Contents, Frame, Header, Hello, Message, Report};

/// A frame that anyone waits for stays small enough for one datagram.
const SMALL_FRAME: usize = 1000;
const LARGE_FRAME: usize = 128 << 10;
const REPORTS_PER_PARCEL: usize = 16;

pub(crate) struct Link {
    pub(crate) run: Run,
    /// `None` until the peer is heard.
    pub(crate) incarnation: Option<u64>,
    /// Until then, the incarnation that another peer's counters gave it.
    pub(crate) rumoured: Option<u64>,
    /// When it was last heard, or else first known of.
    pub(crate) heard: Instant,
    /// When the transport last found it while it was not being heard.
    pub(crate) discovered: Instant,
    pub(crate) hello: Option<Hello>,
    /// A failure detector thinks that it is down.
    pub(crate) suspect: bool,
    /// When it was asked something, if it has said nothing since.
    pub(crate) asked: Option<Instant>,
    /// When it was last asked for a heartbeat.
    pub(crate) probed: Instant,
    /// When it was last sent the census.
    pub(crate) census_sent: Option<Instant>,
    /// It has sent its whole census.
    pub(crate) census_heard: bool,
    /// For how long its parcels were lost for good, until its view is fetched.
    pub(crate) gap: Duration,
    pub(super) haste: Haste,
    /// A parcel is wanted at once, so all that are before it go too.
    pub(super) flush_now: bool,
    pub(super) urgent: Vec<Message>,
    pub(super) unhurried: Vec<Message>,
    pub(super) reports: Vec<Report>,
    pub(super) outbound: Outbound,
    pub(super) inbound: Inbound,
    /// Its cell has a relay, and so has this node's.
    pub(super) has_relay: bool,
    pub(super) delivery: Delivery,
    pub(super) bulletins: Heard,
    /// When to ask for the parcels that are missing.
    pub(super) repair_at: Instant,
    pub(super) gauge: Gauge,
    serial: u16,
}

/// Folds an incarnation for a header.
pub(super) fn fold(incarnation: u64) -> u32 {
    (incarnation ^ (incarnation >> 32)) as u32
}

impl Link {
    pub(super) fn new(run: Run, first_parcel: u64, delivery: Delivery, now: Instant) -> Self {
        Self {
            run,
            incarnation: None,
            rumoured: None,
            heard: now,
            discovered: now,
            hello: None,
            suspect: false,
            asked: None,
            probed: now,
            census_sent: None,
            census_heard: false,
            gap: Duration::ZERO,
            haste: Haste::Never,
            flush_now: false,
            urgent: Vec::new(),
            unhurried: Vec::new(),
            reports: Vec::new(),
            outbound: Outbound::starting_at(first_parcel),
            inbound: Inbound::default(),
            has_relay: false,
            delivery,
            bulletins: Heard::default(),
            repair_at: Instant::MAX,
            gauge: Gauge::default(),
            serial: 0,
        }
    }

    pub(crate) fn round_trip(&self) -> Option<Duration> {
        self.gauge.round_trip()
    }

    /// How long to wait for an answer before taking the question for lost.
    pub(crate) fn patience(&self) -> Duration {
        self.gauge.patience()
    }

    /// Whether it has missed fewer than three heartbeats.
    pub(crate) fn is_up(&self, now: Instant, drift_window: Duration) -> bool {
        self.incarnation.is_some() && now.since(self.heard) < drift_window * 3
    }

    /// Whether an answer can be counted on.
    pub(crate) fn is_responsive(&self, now: Instant) -> bool {
        !self.suspect
            && self
                .asked
                .is_none_or(|asked| now.since(asked) < self.patience() * 2)
    }

    /// How far behind this node's knowledge of the peer's spends may be.
    pub(crate) fn lag(&self, now: Instant) -> Duration {
        self.inbound.lag(now)
    }

    /// Whether every parcel is acknowledged.
    pub(crate) fn is_flushed(&self) -> bool {
        self.outbound.oldest().is_none() && self.reports.is_empty()
    }

    pub(crate) fn loss(&self) -> f64 {
        self.gauge.loss()
    }

    /// How many times to send what a check waits for. There is no time to find out that it was
    /// lost, so enough copies go that about one in a hundred is.
    fn copies(&self) -> usize {
        let theirs = self
            .hello
            .map_or(0.0, |hello| f64::from(hello.loss) / 256.0);
        match self.loss().max(theirs) {
            loss if loss < 0.015 => 1,
            loss if loss < 0.06 => 2,
            loss if loss < 0.12 => 3,
            _ => 5,
        }
    }

    /// Writes the frames that are due: the urgent messages, and with `all` everything else.
    pub(super) fn write(
        &mut self,
        ends: Ends,
        all: bool,
        now: Instant,
        out: &mut impl Extend<Transmit>,
    ) {
        let up = self.is_up(now, ends.drift_window);
        while !self.reports.is_empty() {
            let reports = self
                .reports
                .split_off(self.reports.len().saturating_sub(REPORTS_PER_PARCEL));
            self.outbound
                .push(Contents::Reports(reports).encode().into(), now);
        }
        self.flush_now = false;
        let mut sent = false;
        while !self.urgent.is_empty() {
            let mut budget = SMALL_FRAME;
            let mut messages = take(&mut self.urgent, &mut budget, true);
            let awaited = messages.iter().any(|message| {
                matches!(
                    message,
                    Message::Ask(_) | Message::Grant(_) | Message::Renew { .. }
                )
            });
            messages.append(&mut take(&mut self.unhurried, &mut budget, false));
            self.emit(
                ends,
                messages,
                if up { budget } else { 0 },
                if awaited { self.copies() } else { 1 },
                now,
                out,
            );
            sent = true;
        }
        while all && (!self.unhurried.is_empty() || (up && self.outbound.has_due())) {
            let mut budget = LARGE_FRAME;
            let messages = take(&mut self.unhurried, &mut budget, true);
            let copies = if messages.is_empty() {
                1
            } else {
                self.copies().min(2)
            };
            self.emit(
                ends,
                messages,
                if up { budget } else { 0 },
                copies,
                now,
                out,
            );
            sent = true;
        }
        if !sent && self.inbound.owes_ack() {
            self.emit(ends, Vec::new(), 0, 1, now, out);
        }
    }

    fn emit(
        &mut self,
        ends: Ends,
        messages: Vec<Message>,
        budget: usize,
        copies: usize,
        now: Instant,
        out: &mut impl Extend<Transmit>,
    ) {
        let offsets = self.outbound.take(budget, now);
        let (first_kept, kept) = self.outbound.span();
        let header = Header {
            from: ends.own,
            incarnation: ends.incarnation,
            to: self.incarnation.map(fold),
            serial: self.serial,
            stamp: stamp(now),
            echo: self.gauge.echo(now, ends.drift_window * 2),
            first_kept,
            kept,
            received: self.inbound.acknowledge(),
        };
        let membership = offsets.is_empty()
            && !messages.is_empty()
            && messages.iter().all(Message::is_membership);
        let parcels = offsets
            .iter()
            .map(|&offset| self.outbound.parcel(offset, now))
            .collect();
        let mut frame = Frame {
            header,
            parcels,
            messages,
        };
        for _ in 0..copies {
            self.serial = self.serial.wrapping_add(1);
            frame.header.serial = self.serial;
            let bytes = frame.encode();
            // Large frames go by a transport that repairs its own losses.
            let large = bytes.len() > 2 * SMALL_FRAME;
            out.extend([Transmit {
                to: ends.peer,
                frame: bytes,
                membership,
            }]);
            if large {
                break;
            }
        }
    }
}

/// Who is writing to whom.
#[derive(Clone, Copy)]
pub(super) struct Ends {
    pub(super) own: NodeId,
    pub(super) incarnation: u64,
    pub(super) peer: NodeId,
    pub(super) drift_window: Duration,
}

/// The first messages of `queue` that fit `budget`; with `at_least_one`, one even if it does not.
fn take(queue: &mut Vec<Message>, budget: &mut usize, at_least_one: bool) -> Vec<Message> {
    let mut count = 0;
    for message in queue.iter() {
        if message.size_hint() > *budget && !(at_least_one && count == 0) {
            break;
        }
        *budget = budget.saturating_sub(message.size_hint());
        count += 1;
    }
    if count == queue.len() {
        std::mem::take(queue)
    } else {
        queue.drain(..count).collect()
    }
}
