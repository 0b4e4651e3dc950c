//! The lender's side of a loan.

use std::collections::VecDeque;

use hashbrown::HashMap;

use super::demand::STEADY_CHECKS;
use super::desk::{Desk, DeskId};
use super::outlook::Outlook;
use super::{Context, lender_term};
use crate::amount::{Amount, Grains, Part};
use crate::ids::{NodeId, Run};

use crate::policy::Algorithm;
use crate::table::{Bucket, Slice};
use crate::time::{Instant, nanos};
use crate::wire::{Ask, Grant, LoanId, Message, Need, Report, Sixteenths};

/// For how many drift windows after a loan ended its tokens can still be returned.
const LATE_RETURNS: u32 = 5;

struct Lent {
    borrower: NodeId,
    run: Run,
    id: LoanId,
    era: u64,
    granted: Instant,
    /// What the borrower is not known to have given up.
    slice: Slice,
    returned: Amount,
    /// When the borrower must have let go, and every token that it spent must have come back.
    ends: Instant,
    /// The slice is no longer counted against the share.
    ended: bool,
}

#[derive(Default)]
pub(super) struct Lending {
    loans: Vec<Lent>,
    last_recall: Option<Instant>,
    suitors: Vec<Suitor>,
}

/// A desk whose checks may still be waiting after this one ran out.
struct Suitor {
    node: NodeId,
    desk: DeskId,
    until: Instant,
    /// The least that is worth calling it for. It would be refused less, and be called again.
    least: Amount,
}

impl Lending {
    pub(super) fn count(&self) -> usize {
        self.loans.iter().filter(|loan| !loan.ended).count()
    }

    /// When refill will have made enough to call a suitor that is still waiting then.
    pub(super) fn next_call(&self, bucket: &Bucket<'_>) -> Option<Instant> {
        let call = |suitor: &Suitor| {
            let at = bucket.time_on_hand(bucket.quota.grains(suitor.least));
            (bucket.now() < at && at < suitor.until).then_some(at)
        };
        self.suitors.iter().filter_map(call).min()
    }

    /// When a loan next ends or is forgotten; `None` if there is none.
    pub(super) fn next_due(&self, cx: &Context<'_>) -> Option<Instant> {
        let due = |loan: &Lent| {
            if loan.ended {
                loan.ends + cx.drift_window() * LATE_RETURNS
            } else {
                loan.ends
            }
        };
        self.loans.iter().map(due).min()
    }
}

/// The answers to recent asks. A repeated ask gets the same grant, so that it is lent once.
#[derive(Default)]
pub(crate) struct Answers {
    grants: HashMap<(Run, LoanId), Grant>,
    expiry: VecDeque<(Instant, Run, LoanId)>,
}

impl Answers {
    pub(crate) fn get(&self, run: Run, loan: LoanId) -> Option<Grant> {
        self.grants.get(&(run, loan)).copied()
    }

    pub(crate) fn remember(&mut self, run: Run, grant: Grant, until: Instant) {
        self.grants.insert((run, grant.loan), grant);
        self.expiry.push_back((until, run, grant.loan));
    }

    pub(crate) fn expire(&mut self, now: Instant) {
        while let Some((_, run, loan)) = self.expiry.pop_front_if(|answer| answer.0 <= now) {
            self.grants.remove(&(run, loan));
        }
        if self.expiry.is_empty() {
            *self = Self::default();
        }
    }
}

impl Need {
    /// The need for which a lender digs deepest.
    const ANY: Self = Self::Now {
        lacking: Amount::ZERO,
    };
}

impl Grant {
    pub(crate) fn nothing(loan: LoanId, round: u32) -> Self {
        Self {
            loan,
            round,
            slice: Slice::EMPTY,
            spare_tokens: Sixteenths::default(),
            spare_rate: Part::ZERO,
            busy: false,
        }
    }
}

/// When a loan that is granted or renewed now can be taken to have ended.
fn end_of_term(bucket: &Bucket<'_>, cx: &Context<'_>) -> Instant {
    let held = bucket
        .quota
        .hold_time()
        .map_or_else(Default::default, |hold| hold + hold / 8);
    let term = lender_term(cx.drift_window()) + held;
    #[cfg(feature = "flaws")]
    let term = if cx.flaw == Some(crate::Flaw::LenderFreesEarly) {
        Default::default()
    } else {
        term
    };
    (cx.now + term).min(bucket.era_end())
}

impl Desk {
    /// Frees the room and refill of the loans that have ended. Their tokens may have been spent,
    /// so they come back only where spent tokens have by now.
    pub(super) fn end_lent(&mut self, bucket: &mut Bucket<'_>, cx: &mut Context<'_>) {
        let fixed = bucket.quota.algorithm() == Algorithm::FixedWindow;
        for loan in self.lending.loans.iter_mut().filter(|loan| !loan.ended) {
            let new_window = fixed && loan.era != bucket.era();
            if loan.ends <= cx.now || new_window {
                let refilled =
                    new_window || (bucket.quota.hold_time().is_some() && loan.era == bucket.era());
                bucket.reshape(
                    |pool| pool.lent = pool.lent.minus(loan.slice),
                    |grown| if refilled { grown } else { Grains::ZERO },
                );
                cx.totals.unreported += u64::from(!new_window);
                loan.ended = true;
                if refilled {
                    loan.slice = Slice::EMPTY;
                }
            }
        }
        let forget = cx.now.before(cx.drift_window() * LATE_RETURNS);
        self.lending
            .loans
            .retain(|loan| !loan.ended || (loan.slice.room > Amount::ZERO && loan.ends > forget));
    }

    /// Lends what can be spared of what is asked.
    pub(crate) fn lend(
        &mut self,
        bucket: &mut Bucket<'_>,
        cx: &mut Context<'_>,
        borrower: NodeId,
        run: Run,
        ask: &Ask,
    ) -> Grant {
        if ask.era != bucket.era() {
            return Grant::nothing(ask.loan, 0);
        }
        let outlook = self.outlook(bucket, cx);
        let spare = self.spare(bucket, &outlook, ask.need, borrower < cx.peers.own);
        let mut slice = ask.want.at_most(spare);
        let drained = slice.room < ask.want.room && !matches!(ask.need, Need::Level { .. });
        if drained {
            self.stance.courted_until = cx.now + cx.farthest + cx.peers.pacer.beat() * 2;
        }
        if let Need::Now { lacking } = ask.need {
            // A part of what is lacking may be stranded there. It goes only if the rest can come
            // from other holders, and it would not soon be spent here.
            let in_demand = outlook.evidence >= STEADY_CHECKS
                && outlook.demand > outlook.rate * bucket.share().fraction()
                && self.queue.is_empty();
            let least = if bucket.share() == Part::WHOLE {
                lacking
            } else if in_demand && bucket.is_fast() {
                lacking.min(Amount::TOKEN)
            } else {
                Amount::ZERO
            };
            if slice.room < least {
                slice.room = Amount::ZERO;
            }
            // Whatever comes to a busy lender is spent there, so it neither recalls nor calls.
            if slice.room < lacking && !outlook.busy {
                self.recall(cx, borrower);
            }
            self.lending
                .suitors
                .retain(|suitor| suitor.node != borrower);
            // One that got all there was may lack more.
            if (slice.room < ask.want.room || slice.room == spare.room) && !outlook.busy {
                self.lending.suitors.push(Suitor {
                    node: borrower,
                    desk: ask.loan.desk,
                    until: cx.now + bucket.quota.max_wait,
                    least: least.max(Amount(Amount::TOKEN.0 / 2)),
                });
            }
        }
        if slice != Slice::EMPTY {
            let tokens = bucket.quota.grains(slice.room);
            bucket.reshape(|pool| pool.lent = pool.lent.plus(slice), |_| -tokens);
            let ends = end_of_term(bucket, cx);
            let (id, era, granted) = (ask.loan, ask.era, cx.now);
            self.lending.loans.push(Lent {
                borrower,
                run,
                id,
                era,
                granted,
                slice,
                returned: Amount::ZERO,
                ends,
                ended: false,
            });
            cx.totals.lent += 1;
            if ask.dependent {
                self.demand
                    .add_loan(slice.room.tokens().min(outlook.share), cx.now);
            }
        }
        self.grant(bucket, &outlook, ask.loan, 0, slice)
    }

    fn grant(
        &self,
        bucket: &Bucket<'_>,
        outlook: &Outlook,
        loan: LoanId,
        round: u32,
        slice: Slice,
    ) -> Grant {
        let spare = self.spare(bucket, outlook, Need::ANY, false);
        Grant {
            loan,
            round,
            slice,
            spare_tokens: Sixteenths::of(spare.room),
            spare_rate: spare.rate,
            busy: outlook.busy,
        }
    }

    /// The most that can be lent. Only the caps by the share and the tokens on hand are needed
    /// for the bound.
    fn spare(&self, bucket: &Bucket<'_>, outlook: &Outlook, need: Need, outranked: bool) -> Slice {
        let (room, rate) = bucket.unlent();
        let on_hand = bucket.quota.amount(bucket.on_hand());
        // Two nodes that each hold part of the last token must not both cling to it.
        let stuck = self
            .queue
            .front()
            .is_some_and(|&(_, cost)| on_hand < Amount::whole(cost));
        let kept = match need {
            Need::Now { .. } if stuck && outranked => 0.0,
            Need::Now { .. } => outlook.waiting,
            Need::Soon => outlook.waiting + outlook.ahead,
            Need::Level { fill } => {
                outlook.waiting
                    + outlook
                        .drain
                        .min(outlook.ahead)
                        .max(fill.fraction() * outlook.share)
            }
        };
        Slice {
            room: (on_hand - Amount::about(kept))
                .min(bucket.quota.amount(room))
                .max(Amount::ZERO),
            rate: (bucket.rate() - rate_to_keep(bucket, outlook))
                .min(rate)
                .max(Part::ZERO),
        }
    }

    /// Tells the nodes that were turned down when there is something to lend again. Says whether
    /// one is so near that spare tokens reach it sooner from here than by way of their lenders.
    pub(super) fn call_suitors(
        &mut self,
        bucket: &Bucket<'_>,
        cx: &mut Context<'_>,
        outlook: &Outlook,
    ) -> bool {
        self.lending.suitors.retain(|suitor| suitor.until > cx.now);
        let round_trip = |node| cx.peers.get(node).and_then(|link| link.round_trip());
        let nearest = self
            .lending
            .suitors
            .iter()
            .filter_map(|suitor| round_trip(suitor.node))
            .min();
        let Some(nearest) = nearest.filter(|_| outlook.on_hand - outlook.waiting >= 0.5) else {
            return false;
        };
        let spare = self.spare(bucket, outlook, Need::ANY, false).room;
        let mut suitors = std::mem::take(&mut self.lending.suitors);
        for Suitor { node, desk, .. } in suitors.extract_if(.., |suitor| suitor.least <= spare) {
            let (spare, haste) = (Sixteenths::of(spare), self.haste(cx, true));
            (cx.peers).send(node, Message::Restocked { desk, spare }, haste);
        }
        self.lending.suitors = suitors;
        nearest < cx.farthest / 8
    }

    /// Asks borrowers that have had room for a while to give back what they can spare.
    pub(super) fn recall(&mut self, cx: &mut Context<'_>, needy: NodeId) {
        let beat = cx.peers.pacer.beat();
        if self
            .lending
            .last_recall
            .is_some_and(|last| cx.now < last + beat)
        {
            return;
        }
        let holding = self
            .lending
            .loans
            .iter()
            .filter(|loan| !loan.ended && loan.slice.room > Amount::ZERO);
        let mut borrowers: Vec<_> = holding
            .filter(|loan| loan.borrower != needy && loan.granted < cx.now)
            .map(|loan| (loan.borrower, loan.id.desk))
            .collect();
        borrowers.sort_unstable();
        borrowers.dedup();
        for (borrower, desk) in borrowers {
            let haste = self.haste(cx, true);
            cx.peers
                .send(borrower, Message::Recall { desk, needy }, haste);
            self.lending.last_recall = Some(cx.now);
        }
    }

    /// Takes back what a report gives up.
    pub(crate) fn take_report(
        &mut self,
        bucket: &mut Bucket<'_>,
        cx: &Context<'_>,
        run: Run,
        report: &Report,
    ) {
        let loans = &mut self.lending.loans;
        let Some(at) = loans
            .iter()
            .position(|loan| (loan.run, loan.id) == (run, report.loan))
        else {
            return;
        };
        let loan = &mut loans[at];
        let freed = loan.slice.minus(loan.slice.at_most(report.kept));
        let returned = (report.returned - loan.returned).clamp(Amount::ZERO, freed.room);
        loan.slice = loan.slice.minus(freed);
        loan.returned += returned;
        let tokens = if loan.era == bucket.era() {
            bucket.quota.grains(returned)
        } else {
            Grains::ZERO
        };
        if loan.ended {
            // The room was freed empty and may have refilled since, at up to the whole rate.
            // Crediting that much again would mint tokens.
            let refilled = bucket
                .quota
                .refill(Part::WHOLE, nanos(cx.now.since(loan.ends)));
            bucket.reshape(|_| {}, |_| (tokens - refilled).max(Grains::ZERO));
        } else {
            bucket.reshape(
                |pool| pool.lent = pool.lent.minus(freed),
                |grown| tokens.min(grown),
            );
        }
        if loan.slice == Slice::EMPTY {
            loans.remove(at);
        }
    }

    /// Counts a loan for another term, and tells the borrower how much of it to keep.
    pub(crate) fn renew(
        &mut self,
        bucket: &mut Bucket<'_>,
        cx: &mut Context<'_>,
        run: Run,
        id: LoanId,
        round: u32,
    ) -> Grant {
        let outlook = self.outlook(bucket, cx);
        let short = rate_to_keep(bucket, &outlook) - bucket.rate();
        let renewable = |loan: &&mut Lent| {
            (loan.run, loan.id) == (run, id) && !loan.ended && loan.era == bucket.era()
        };
        let Some(loan) = self
            .lending
            .loans
            .iter_mut()
            .find(renewable)
            .filter(|_| !bucket.is_overlent())
        else {
            return Grant::nothing(id, round);
        };
        // All of it stays counted until the borrower reports that it has given some up.
        loan.ends = end_of_term(bucket, cx);
        let reclaimed = if short.0 > bucket.share().0 / 4 {
            short.min(loan.slice.rate)
        } else {
            Part::ZERO
        };
        let keep = Slice {
            rate: loan.slice.rate - reclaimed,
            ..loan.slice
        };
        self.grant(bucket, &outlook, id, round, keep)
    }
}

/// The refill not to lend: what the demand here needs, and up to a quarter in any case. A share that is
/// low does not take its refill back, because refill that changes hands is lost on the way; it
/// is levelled with tokens instead.
fn rate_to_keep(bucket: &Bucket<'_>, outlook: &Outlook) -> Part {
    // What is kept can leave only as tokens, so a share with little room keeps less.
    let refill = outlook.rate * bucket.share().fraction() * outlook.reach;
    let kept = (outlook.share / (8.0 * refill).max(f64::MIN_POSITIVE)).min(0.25);
    Part::about(bucket.share().fraction() * kept).max(outlook.wanted_rate)
}
