//! What nodes say to each other. Changing any of it means a new [`WIRE_VERSION`](super::WIRE_VERSION).

use std::time::Duration;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use crate::amount::{Amount, Part};
use crate::counter::Totals;
use crate::ids::NodeId;
use crate::members::{Catalog, Record};
use crate::policy::PolicyTag;
use crate::table::{Cursor, Level, Slice};

/// Everything that one node has for another at one moment.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Frame<'a> {
    pub(crate) header: Header,
    #[serde(borrow)]
    pub(crate) parcels: Vec<Parcel<'a>>,
    pub(crate) messages: Vec<Message>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) from: NodeId,
    pub(crate) incarnation: u64,
    /// The receiver's incarnation as the sender knows it, folded. With it a loan names both runs.
    pub(crate) to: Option<u32>,
    /// Counts frames, so that the receiver can tell how many are lost.
    pub(crate) serial: u16,
    /// The sender's clock, in microseconds, wrapping.
    pub(crate) stamp: u32,
    /// The receiver's last stamp, plus the time that the sender has had it.
    pub(crate) echo: Option<u32>,
    /// The parcels that were sent and can be sent again.
    pub(crate) first_kept: u64,
    pub(crate) kept: u32,
    /// All of the receiver's parcels below this number have arrived.
    pub(crate) received: u64,
}

/// Encoded [`Contents`], which are sent again until they arrive.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Parcel<'a> {
    /// Its number, less the header's `first_kept`.
    pub(crate) offset: u32,
    pub(crate) age: Millis,
    #[serde(serialize_with = "as_bytes")]
    pub(crate) contents: &'a [u8],
}

fn as_bytes<S: serde::Serializer>(bytes: &&[u8], to: S) -> Result<S::Ok, S::Error> {
    to.serialize_bytes(bytes)
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Contents<'a> {
    Bulletins(Hop, #[serde(borrow)] Vec<Bulletin<'a>>),
    Reports(Vec<Report>),
    Reset(PolicyTag, CompactString),
}

/// The step that bulletins have just made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Hop {
    /// From their origin to a peer, for that peer alone.
    Direct,
    /// From their origin to its relay.
    Up,
    /// From that relay to another.
    Across,
    /// From a relay to its cell.
    Down,
}

/// What one run has to tell every peer of one policy's keys.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Bulletin<'a> {
    pub(crate) origin: NodeId,
    /// The origin's, folded.
    pub(crate) incarnation: u32,
    /// Counts the run's bulletins.
    pub(crate) number: u64,
    /// How old it was when its parcel was written.
    pub(crate) age: Millis,
    /// Some key of it is near its limit or moving fast.
    pub(crate) urgent: bool,
    pub(crate) policy: PolicyTag,
    /// Encoded [`Delta`]s, one after another.
    #[serde(serialize_with = "as_bytes")]
    pub(crate) deltas: &'a [u8],
}

/// How far the bulletins of two nodes have got with each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// None of the sender's below this number is still to come.
    pub(crate) floor: u64,
    /// All of the receiver's below this number have arrived.
    pub(crate) heard: u64,
    /// One more than the newest of the receiver's that a relay delivered in time.
    pub(crate) relayed: u64,
}

/// The origin's slot of one key's G-counter, and what the receiver needs to place the news in time.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Delta<'a> {
    pub(crate) key: &'a str,
    pub(crate) era: u64,
    pub(crate) totals: Totals,
    /// How much was spent (or, if negative, refunded) since the sender's last delta.
    pub(crate) fresh: i64,
    /// How long ago the first of that was.
    pub(crate) age: Millis,
    /// How far the sender's own view is below the burst.
    pub(crate) deficit: Sixteenths,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Hello(Hello),
    Census(CensusNews),
    /// Parcels to send again.
    Missing(Vec<u64>),
    Ask(Ask),
    /// Asks for a loan to last another drift window, counted from this `round`.
    Renew {
        report: Report,
        round: u32,
        urgent: bool,
    },
    Grant(Grant),
    /// A lender has turned `needy` down, and wants what the desk can spare back.
    Recall {
        desk: u32,
        needy: NodeId,
    },
    /// A lender that ran out has tokens again.
    Restocked {
        desk: u32,
        spare: Sixteenths,
    },
    Fetch(Fetch),
    Page(Page),
}

impl Message {
    pub(crate) fn is_membership(&self) -> bool {
        matches!(self, Self::Hello(_) | Self::Census(_))
    }
}

/// A heartbeat, and the sender's vote on who holds the shares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) serial: u64,
    pub(crate) census: u64,
    pub(crate) vote: Vote,
    /// It has the cluster's view.
    pub(crate) has_view: bool,
    pub(crate) wants_reply: bool,
    pub(crate) wants_census: bool,
    /// Of the receiver's frames, in 256ths.
    pub(crate) loss: u8,
    pub(crate) bulletins: Progress,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Vote {
    pub(crate) roster: u64,
    /// Rises whenever a node changes its mind, so that an old vote is not taken for a new one.
    pub(crate) epoch: u64,
    /// Its shares and its loans fit the roster.
    pub(crate) fits: bool,
    /// It has seen every voter fit the roster.
    pub(crate) agreed: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CensusNews {
    pub(crate) records: Vec<Record>,
    pub(crate) catalogs: Vec<Catalog>,
    /// With a whole census, whether the sender has met all the members that it expected.
    pub(crate) formed: Option<bool>,
}

/// A loan, by the borrower's numbers. The frame names the two runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct LoanId {
    pub(crate) desk: u32,
    pub(crate) serial: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Ask {
    pub(crate) policy: PolicyTag,
    pub(crate) key: CompactString,
    pub(crate) era: u64,
    pub(crate) loan: LoanId,
    /// Room is always lent full of tokens.
    pub(crate) want: Slice,
    pub(crate) need: Need,
    /// The answer must not wait for a round.
    pub(crate) urgent: bool,
    /// The borrower lives on loans of tokens, so its demand is its lenders' demand.
    pub(crate) dependent: bool,
}

/// Why tokens are wanted, which decides how deep the lender digs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Need {
    /// A check waits, and lacks this much.
    Now { lacking: Amount },
    /// Checks would soon wait.
    Soon,
    /// To even out the shares; the lender keeps its own this full.
    Level { fill: Part },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) loan: LoanId,
    /// 0 answers the ask; later rounds answer renewals.
    pub(crate) round: u32,
    /// In round 0 what is lent. Later, the most that the borrower may keep; and if that is
    /// nothing, the loan was not renewed.
    pub(crate) slice: Slice,
    /// What the lender could still lend.
    pub(crate) spare_tokens: Sixteenths,
    pub(crate) spare_rate: Part,
    /// The lender's own checks take all of its refill, as fast as it comes.
    pub(crate) busy: bool,
}

/// What has become of a loan. What is kept only falls and what is returned only rises, so a
/// report that is repeated, late or lost does no harm.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) policy: PolicyTag,
    pub(crate) key: CompactString,
    pub(crate) loan: LoanId,
    pub(crate) kept: Slice,
    /// Tokens handed back, in the room that is no longer kept.
    pub(crate) returned: Amount,
}

/// Asks for the next part of the receiver's view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fetch {
    pub(crate) serial: u32,
    pub(crate) cursor: Cursor,
    /// Only the keys that changed within this time.
    pub(crate) within: Option<Millis>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Page {
    pub(crate) serial: u32,
    /// The runs that slots refer to by position: a node and its incarnation.
    pub(crate) runs: Vec<(NodeId, u64)>,
    pub(crate) keys: Vec<KeyState>,
    pub(crate) next: Option<Cursor>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct KeyState {
    pub(crate) policy: PolicyTag,
    pub(crate) key: CompactString,
    pub(crate) level: Level,
    pub(crate) slots: smallvec::SmallVec<[(u16, Totals); 1]>,
}

/// A duration, rounded down to milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Millis(pub(crate) u64);

impl Millis {
    pub(crate) fn of(span: Duration) -> Self {
        Self(crate::time::nanos(span) / 1_000_000)
    }

    pub(crate) fn duration(self) -> Duration {
        Duration::from_millis(self.0).min(crate::text::MAX_DURATION)
    }
}

/// Tokens, rounded down to sixteenths: a byte or three where exactness is not needed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Sixteenths(u64);

impl Sixteenths {
    const ONE: i64 = Amount::TOKEN.0 / 16;

    pub(crate) fn of(amount: Amount) -> Self {
        Self((amount.0.max(0) / Self::ONE) as u64)
    }

    pub(crate) fn amount(self) -> Amount {
        Amount::from_wide(i128::from(self.0) * i128::from(Self::ONE))
    }
}
