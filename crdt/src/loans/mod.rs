//! Loans: moving room, tokens and refill to the nodes that need them.
//!
//! Safety is in [`lend`] and [`borrow`], and rests on two rules. A lender counts a loan against
//! its share until the borrower has reported it given up, or until it must have ended. A borrower
//! lets go one drift window after it *asked*, which is before the lender granted. Everything in
//! [`demand`], [`outlook`], [`sources`], [`plan`] and [`asks`] is heuristic: it decides how well
//! the limit is used, never whether it holds.

mod asks;
mod borrow;
mod demand;
mod desk;
mod lend;
mod outlook;
mod plan;
mod sources;

use std::time::Duration;

pub(crate) use desk::{Desk, DeskId, Desks};
pub(crate) use lend::Answers;

use crate::peers::Peers;
use crate::table::Terms;
use crate::time::Instant;

/// What a desk needs of the rest of the node.
pub(crate) struct Context<'a> {
    pub(crate) now: Instant,
    pub(crate) peers: &'a mut Peers,
    pub(crate) terms: &'a Terms,
    pub(crate) roster: Option<&'a crate::members::Roster>,
    /// Changes whenever the terms do.
    pub(crate) terms_version: u64,
    /// The longest round trip to a peer.
    pub(crate) farthest: Duration,
    pub(crate) totals: &'a mut LoanTotals,
    #[cfg(feature = "flaws")]
    pub(crate) flaw: Option<crate::Flaw>,
}

impl Context<'_> {
    pub(crate) fn drift_window(&self) -> Duration {
        self.peers.drift_window
    }

    /// Whether `node` may lend to this one: a node that was voted out must not, because its share
    /// is about to be dealt again.
    fn may_borrow_from(&self, node: crate::ids::NodeId) -> bool {
        self.roster.is_some_and(|roster| roster.has_voter(node))
    }
}

/// How long a lender counts a loan after granting it: the borrower's drift window, and a margin
/// for two clocks that are each off by up to 5%.
pub(crate) fn lender_term(drift_window: Duration) -> Duration {
    drift_window + drift_window / 8
}

/// What a node has done with loans since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LoanTotals {
    /// Loans that it asked for.
    pub asked: u64,
    /// Loans that it received.
    pub borrowed: u64,
    /// Loans that it granted.
    pub lent: u64,
    /// Loans that it granted and that ended without a report, so that their tokens were lost.
    pub unreported: u64,
}
