//! Everything that a node does off the request path, as one state machine.

mod gossip;
mod greetings;
mod membership;
mod sharing;
mod status;
mod sweep;
mod sync;
mod trade;
mod voting;
mod waiters;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use gossip::Gossip;
use membership::Membership;
use sharing::Sharing;
pub use sharing::TooManyPolicies;
pub use status::{Degraded, Event, MemberStatus, Status};
use sweep::Sweep;
use sync::Sync;
use trade::LowKeys;
pub use waiters::Ticket;
use waiters::Waiters;

use crate::ids::NodeId;
use crate::loans::{Answers, Desks, LoanTotals};
use crate::peers::{Peers, Receipt, Transmit};
use crate::policy::Policies;
use crate::settings::Settings;
use crate::table::Table;
use crate::time::{Instant, nanos};
use crate::wire::{Contents, Frame, Message, WireError};

/// How many keys or desks one step of background work takes before frames get their turn.
const WORK_PER_STEP: usize = 2048;

/// A deliberate fault in the protocol, to show that a checker can fail.
#[cfg(feature = "flaws")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// A lender stops counting a loan at once, while the borrower still has it.
    LenderFreesEarly,
    /// Every delta is counted twice.
    DeltaCountedTwice,
}

/// What a node starts with.
#[derive(Clone, Debug)]
pub struct Setup {
    /// Unique in the cluster, and the same after a restart.
    pub name: String,
    /// Nodes of one region are near each other, and a key's holders are spread over regions.
    pub region: String,
    /// Tells this run from the node's others. It should be higher than theirs.
    pub incarnation: u64,
    /// The key of the table's hash. On a real node it must be random and secret.
    pub seed: u64,
    /// Must have passed [`Settings::validate`].
    pub settings: Settings,
    /// The policies to enforce.
    pub policies: Policies,
    /// Without a cluster the node is an exact local limiter, and sends nothing.
    pub clustered: bool,
    /// Split the table for many threads and keys. A simulation is faster without.
    pub sharded: bool,
    /// The time since the Unix epoch, from which fixed windows are numbered.
    pub unix_time: Duration,
}

/// One node of the protocol. It has no clock, socket or thread: a driver gives it the time and
/// the frames that arrive, calls [`advance`](Self::advance) at [`next_wake`](Self::next_wake),
/// and polls for what comes out.
pub struct Engine {
    table: Arc<Table>,
    settings: Settings,
    clustered: bool,
    peers: Peers,
    membership: Membership,
    sharing: Sharing,
    gossip: Gossip,
    sync: Sync,
    desks: Desks,
    answers: Answers,
    loan_totals: LoanTotals,
    cross_region_bytes: u64,
    waiters: Waiters,
    events: VecDeque<Event>,
    low: LowKeys,
    sweep: Sweep,
    slewed: Instant,
    /// The latest time that the engine was given.
    now: Instant,
    #[cfg(feature = "flaws")]
    flaw: Option<Flaw>,
}

impl Engine {
    /// A node that has just started.
    pub fn new(setup: Setup, now: Instant) -> Self {
        let Setup {
            name,
            region,
            incarnation,
            seed,
            settings,
            policies,
            clustered,
            sharded,
            unix_time,
        } = setup;
        let sharing = Sharing::new(clustered, settings.drift_window);
        let table = Table::new(sharing.terms(), settings.max_keys, sharded, seed, now);
        table.set_unix_offset(unix_offset(now, unix_time));
        let mut engine = Self {
            table: Arc::new(table),
            peers: Peers::new(NodeId::of(&name), incarnation, settings.drift_window),
            membership: Membership::new(name, region, &settings, now),
            settings,
            clustered,
            sharing,
            gossip: Gossip::default(),
            sync: Sync::default(),
            desks: Desks::default(),
            answers: Answers::default(),
            loan_totals: LoanTotals::default(),
            cross_region_bytes: 0,
            waiters: Waiters::default(),
            events: VecDeque::new(),
            low: LowKeys::default(),
            sweep: Sweep::default(),
            slewed: now,
            now,
            #[cfg(feature = "flaws")]
            flaw: None,
        };
        engine
            .set_policies(now, policies)
            .expect("one set of policies has ids to spare");
        engine
    }

    /// Breaks the protocol on purpose.
    #[cfg(feature = "flaws")]
    pub fn set_flaw(&mut self, flaw: Option<Flaw>) {
        self.flaw = flaw;
    }

    /// The request path.
    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// Notes the time. A long gap is a pause of this node, and is not held against its peers.
    fn tick(&mut self, now: Instant) {
        let gap = now.since(self.now);
        self.now = self.now.max(now);
        if gap > self.settings.drift_window * 2 {
            self.excuse(gap - self.settings.drift_window);
        }
    }

    /// Takes a frame from a peer that the transport has authenticated.
    pub fn handle_frame(&mut self, now: Instant, bytes: &[u8]) -> Result<(), WireError> {
        self.tick(now);
        let frame = Frame::decode(bytes)?;
        let from = frame.header.from;
        let receipt = self
            .clustered
            .then(|| self.peers.receive(&frame.header, self.now))
            .flatten();
        let Some(receipt) = receipt else {
            return Ok(());
        };
        if receipt.is_back {
            self.welcome(from);
        }
        if receipt.lost_parcels {
            self.catch_up_from(from);
        }
        for parcel in frame.parcels.iter().filter(|_| receipt.addressed) {
            if self.peers.receive_parcel(&frame.header, parcel) {
                let contents = Contents::decode(parcel.contents)?;
                self.take_parcel(&receipt, contents, parcel.age.duration())?;
            }
        }
        for message in frame.messages {
            if receipt.addressed || message.is_membership() {
                self.take_message(from, &receipt, message);
            }
        }
        self.peers.received(from, self.now);
        Ok(())
    }

    fn take_parcel(
        &mut self,
        receipt: &Receipt,
        contents: Contents<'_>,
        age: Duration,
    ) -> Result<(), WireError> {
        match contents {
            Contents::Bulletins(hop, bulletins) => {
                for bulletin in &bulletins {
                    let age = bulletin.age.duration() + age + receipt.delay;
                    self.take_bulletin(hop, bulletin, age)?;
                }
            }
            Contents::Reports(reports) => reports
                .iter()
                .for_each(|report| self.take_report(receipt.run, report)),
            Contents::Reset(policy, key) => self.take_reset(policy, &key),
        }
        Ok(())
    }

    fn take_message(&mut self, from: NodeId, receipt: &Receipt, message: Message) {
        match message {
            Message::Hello(hello) => self.take_hello(from, receipt, hello),
            Message::Census(news) => self.take_census(from, news),
            Message::Missing(numbers) => self.peers.repeat(from, &numbers, self.now),
            // The borrower has given up on an ask this old, so a grant would only burn tokens.
            Message::Ask(_) if receipt.delay >= self.settings.drift_window => {}
            Message::Ask(ask) => self.take_ask(from, receipt.run, &ask),
            Message::Renew {
                report,
                round,
                urgent,
            } => self.take_renew(from, receipt.run, &report, round, urgent),
            Message::Grant(grant) => self.take_grant(receipt.run, &grant),
            Message::Recall { desk, needy } => self.take_recall(desk, needy),
            Message::Restocked { desk, spare } => self.take_restocked(from, desk, spare.amount()),
            Message::Fetch(fetch) => self.take_fetch(from, fetch),
            Message::Page(page) => self.take_page(from, page, receipt.delay),
        }
    }

    /// Does the work that is due. Large jobs are done in steps, so it returns within
    /// milliseconds; [`next_wake`](Self::next_wake) is then in the past.
    pub fn advance(&mut self, now: Instant) {
        self.tick(now);
        if self.clustered {
            self.tend_membership();
        }
        self.adopt_terms();
        self.fetch_low_keys();
        self.expire_waiters();
        self.review_desks();
        let round = self.flush_deltas();
        self.tend_sync();
        self.sweep();
        self.peers.write(self.now, round);
    }

    /// When [`advance`](Self::advance) next has work. It may be in the past. Any call to the
    /// engine or its table can bring it forward.
    pub fn next_wake(&self) -> Instant {
        let wakes = [
            if self.clustered {
                self.membership.next_wake()
            } else {
                Instant::MAX
            },
            self.sharing.next_wake(),
            self.waiters.next_deadline(),
            self.desks.next_due(),
            self.next_flush(),
            self.sync.next_wake(),
            self.sweep.next_wake(),
            self.peers.next_wake(),
        ];
        let low = self.next_low_fetch();
        wakes.into_iter().fold(low, Instant::min).max(self.now)
    }

    /// The next frame to send.
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        let transmit = self.peers.poll_transmit()?;
        if !transmit.membership && self.membership.is_abroad(transmit.to) {
            self.cross_region_bytes += transmit.frame.len() as u64;
        }
        Some(transmit)
    }

    /// The next thing that is worth a line in the log.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    fn announce(&mut self, event: Event) {
        // A driver need not poll them.
        if self.events.len() == 1024 {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }

    /// Tells the engine the wall clock's time, about once a second. Fixed windows follow it by
    /// at most 0.05%, so a step of the wall clock neither skips a window nor repeats one.
    pub fn set_unix_time(&mut self, now: Instant, unix_time: Duration) {
        let elapsed = now.since(std::mem::replace(&mut self.slewed, now));
        let most = (nanos(elapsed.min(self.settings.drift_window)) / 2000) as i64;
        let offset = self.table.unix_offset();
        let error = unix_offset(now, unix_time).saturating_sub(offset);
        self.table
            .set_unix_offset(offset + error.clamp(-most, most));
    }
}

fn unix_offset(now: Instant, unix_time: Duration) -> i64 {
    let offset = i128::from(nanos(unix_time)) - i128::from(now.as_nanos());
    offset.clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine")
            .field("node", &self.peers.own)
            .finish_non_exhaustive()
    }
}
