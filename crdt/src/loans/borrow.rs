//! The borrower's side of a loan.

use super::Context;
use super::asks::Request;
use super::desk::Desk;
use crate::amount::{Amount, Grains, Part};
use crate::ids::{NodeId, Run};
use crate::peers::Haste;
use crate::policy::Algorithm;
use crate::table::{Bucket, Slice};
use crate::time::Instant;
use crate::wire::{Ask, Grant, LoanId, Message, Report};

/// After this many resends of an ask they slow down, and its lender is not counted on.
pub(super) const PROMPT_RESENDS: u32 = 3;

/// An ask that has not been answered.
pub(super) struct Pending {
    pub(super) lender: NodeId,
    run: Run,
    pub(super) ask: Ask,
    /// One drift window after it was first sent, however often it is sent again.
    ends: Instant,
    resend_at: Instant,
    pub(super) resends: u32,
    /// The tokens that it is counted on for: none once it is overdue.
    pub(super) expected: f64,
}

struct Borrowed {
    lender: NodeId,
    run: Run,
    id: LoanId,
    era: u64,
    slice: Slice,
    returned: Amount,
    ends: Instant,
    /// The last renewal's round, and if it is unanswered, when it was sent.
    round: u32,
    renewing: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Borrowing {
    pub(super) asks: Vec<Pending>,
    loans: Vec<Borrowed>,
    /// Loans that ended while permits kept their room. They are out of the pool.
    overdue: Vec<Borrowed>,
    last_serial: u32,
}

impl Borrowing {
    pub(super) fn count(&self) -> usize {
        self.loans.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.asks.is_empty() && self.loans.is_empty() && self.overdue.is_empty()
    }

    /// When a loan next ends, or an ask is next sent again.
    pub(super) fn next_due(&self) -> Instant {
        let asks = self
            .asks
            .iter()
            .map(|pending| pending.resend_at.min(pending.ends));
        asks.fold(self.valid_until(), Instant::min)
    }

    fn valid_until(&self) -> Instant {
        self.loans
            .iter()
            .map(|loan| loan.ends)
            .min()
            .unwrap_or(Instant::MAX)
    }
}

/// When a loan that is asked for at `asked` ends. In a fixed window that is just before the
/// boundary, which slewing can move a little.
fn end_of_term(bucket: &Bucket<'_>, cx: &Context<'_>, asked: Instant) -> Instant {
    (asked + cx.drift_window()).min(bucket.era_end().before(cx.drift_window() / 1000))
}

impl Desk {
    pub(super) fn ask(
        &mut self,
        bucket: &Bucket<'_>,
        cx: &mut Context<'_>,
        lender: NodeId,
        request: Request,
    ) {
        let ends = end_of_term(bucket, cx, cx.now);
        let beat = cx.peers.pacer.beat();
        if ends <= cx.now {
            // The window is closing, and the loan would be void on arrival.
            return;
        }
        let haste = self.haste(cx, request.urgent);
        let Some(link) = cx.peers.get_mut(lender) else {
            return;
        };
        self.borrowing.last_serial = self.borrowing.last_serial.wrapping_add(1);
        let ask = Ask {
            policy: self.tag,
            key: self.name.key.clone(),
            era: bucket.era(),
            loan: LoanId {
                desk: self.id,
                serial: self.borrowing.last_serial,
            },
            want: request.want,
            need: request.need,
            urgent: haste == Haste::Now,
            dependent: self.stance.dependent,
        };
        let unhurried = if ask.urgent {
            Default::default()
        } else {
            beat * 2
        };
        let resend_at = cx.now + link.patience() + unhurried;
        link.asked.get_or_insert(cx.now + unhurried);
        let (run, expected) = (link.run, request.expected);
        cx.peers.send(lender, Message::Ask(ask.clone()), haste);
        cx.totals.asked += 1;
        self.borrowing.asks.push(Pending {
            lender,
            run,
            ask,
            ends,
            resend_at,
            resends: 0,
            expected,
        });
    }

    /// Sends overdue asks again. If the grant was lost, this fetches it, so no token is burnt.
    pub(super) fn chase(&mut self, cx: &mut Context<'_>) {
        self.borrowing.asks.retain(|pending| pending.ends > cx.now);
        for pending in self
            .borrowing
            .asks
            .iter_mut()
            .filter(|pending| pending.resend_at <= cx.now)
        {
            let link = cx
                .peers
                .get(pending.lender)
                .filter(|link| link.run == pending.run);
            let wait = link.map(|link| {
                let doublings = if link.is_responsive(cx.now) { 0 } else { 2 };
                link.patience()
                    * (1 << pending
                        .resends
                        .saturating_sub(PROMPT_RESENDS)
                        .clamp(doublings, 4))
            });
            pending.resends += 1;
            pending.resend_at = wait.map_or(Instant::MAX, |wait| cx.now + wait);
            pending.expected = 0.0;
            if wait.is_some() {
                cx.peers.send(
                    pending.lender,
                    Message::Ask(pending.ask.clone()),
                    Haste::Now,
                );
            }
        }
    }

    /// Takes a grant, at most once.
    pub(crate) fn take_grant(
        &mut self,
        bucket: &mut Bucket<'_>,
        cx: &mut Context<'_>,
        run: Run,
        grant: &Grant,
    ) {
        if grant.round > 0 {
            return self.take_renewal(bucket, cx, run, grant);
        }
        let asks = &mut self.borrowing.asks;
        let Some(at) = asks
            .iter()
            .position(|pending| (pending.run, pending.ask.loan) == (run, grant.loan))
        else {
            return;
        };
        let Pending {
            lender, ask, ends, ..
        } = asks.remove(at);
        let slice = grant.slice.at_most(ask.want);
        self.sources.answered(lender, grant, Some(&ask), cx);
        if slice == Slice::EMPTY {
            return;
        }
        let mut loan = Borrowed {
            lender,
            run,
            id: ask.loan,
            era: ask.era,
            slice,
            returned: Amount::ZERO,
            ends,
            round: 0,
            renewing: None,
        };
        if ends <= cx.now || ask.era != bucket.era() || !cx.may_borrow_from(lender) {
            (loan.slice, loan.returned) = (Slice::EMPTY, slice.room);
            return cx
                .peers
                .report(lender, run, self.report(&loan), Haste::Soon);
        }
        self.borrowing.loans.push(loan);
        cx.totals.borrowed += 1;
        let (tokens, valid_until) = (
            bucket.quota.grains(slice.room),
            self.borrowing.valid_until(),
        );
        bucket.reshape(
            |pool| (pool.borrowed, pool.valid_until) = (pool.borrowed.plus(slice), valid_until),
            |_| tokens,
        );
    }

    fn take_renewal(
        &mut self,
        bucket: &mut Bucket<'_>,
        cx: &mut Context<'_>,
        run: Run,
        grant: &Grant,
    ) {
        let answers =
            |loan: &Borrowed| (loan.run, loan.id, loan.round) == (run, grant.loan, grant.round);
        let Some(at) = self.borrowing.loans.iter().position(answers) else {
            return;
        };
        let loan = &mut self.borrowing.loans[at];
        let Some(asked) = loan.renewing.take() else {
            return;
        };
        self.sources.answered(loan.lender, grant, None, cx);
        if grant.slice == Slice::EMPTY {
            return self.end_loan(bucket, cx, at);
        }
        loan.ends = loan.ends.max(end_of_term(bucket, cx, asked));
        let cut = Slice {
            room: Amount::ZERO,
            rate: (loan.slice.rate - grant.slice.rate).max(Part::ZERO),
        };
        self.give_up(bucket, cx, at, cut, Grains::ZERO, Haste::Soon);
    }

    /// Renews the loans that would end before a later renewal could be answered.
    pub(super) fn renew_loans(&mut self, bucket: &Bucket<'_>, cx: &mut Context<'_>) {
        let beat = cx.peers.pacer.beat();
        for at in 0..self.borrowing.loans.len() {
            let loan = &self.borrowing.loans[at];
            let Some(link) = cx
                .peers
                .get(loan.lender)
                .filter(|link| link.run == loan.run)
            else {
                continue;
            };
            let (patience, lossy) = (link.patience(), link.loss() > 0.015);
            let lead = patience * if lossy { 2 } else { 1 } + beat * 5 / 2;
            let due = match loan.renewing {
                None => {
                    loan.ends <= cx.now + lead
                        && end_of_term(bucket, cx, cx.now) > loan.ends + beat / 2
                }
                Some(asked) => asked + patience + beat * 2 <= cx.now,
            };
            if !due {
                continue;
            }
            let late = loan.ends < cx.now + patience + beat * 3 / 2;
            let report = self.report(loan);
            let loan = &mut self.borrowing.loans[at];
            (loan.round, loan.renewing) = (loan.round + 1, Some(cx.now));
            let renew = Message::Renew {
                report,
                round: loan.round,
                urgent: late || lossy,
            };
            cx.peers
                .send(loan.lender, renew, Haste::now_if(late || lossy));
        }
    }

    /// Takes out the loans that have ended, earliest first, since the hand froze at each one's end.
    pub(super) fn end_borrowed(&mut self, bucket: &mut Bucket<'_>, cx: &mut Context<'_>) {
        loop {
            let void = |loan: &Borrowed| {
                loan.ends <= cx.now || loan.era != bucket.era() || !cx.may_borrow_from(loan.lender)
            };
            let ended = self
                .borrowing
                .loans
                .iter()
                .enumerate()
                .filter(|(_, loan)| void(loan));
            match ended.min_by_key(|(_, loan)| loan.ends) {
                Some((at, _)) => self.end_loan(bucket, cx, at),
                None => break,
            }
        }
        self.return_overdue(bucket, cx);
    }

    fn end_loan(&mut self, bucket: &mut Bucket<'_>, cx: &mut Context<'_>, at: usize) {
        let loan = &self.borrowing.loans[at];
        let slice = loan.slice;
        let permits = bucket.quota.algorithm() == Algorithm::Concurrency;
        if loan.era == bucket.era() && !permits {
            if bucket.quota.algorithm() == Algorithm::SlidingWindow {
                bucket.void_refunds();
            }
            return self.give_up(bucket, cx, at, slice, Grains::ZERO, Haste::Soon);
        }
        // What was spent stays on this node's account: permits are its to release, and another
        // window's spends are not the lender's.
        let loan = self.borrowing.loans.remove(at);
        let valid_until = self.borrowing.valid_until();
        bucket.reshape(
            |pool| (pool.borrowed, pool.valid_until) = (pool.borrowed.minus(slice), valid_until),
            |grown| grown,
        );
        if permits && loan.era == bucket.era() {
            self.borrowing.overdue.push(loan);
        }
    }

    /// Returns the room of ended loans as the permits in it are dropped.
    fn return_overdue(&mut self, bucket: &Bucket<'_>, cx: &mut Context<'_>) {
        if self.borrowing.overdue.is_empty() {
            return;
        }
        let mut in_use = (-bucket.quota.amount(bucket.on_hand())).max(Amount::ZERO);
        for mut loan in std::mem::take(&mut self.borrowing.overdue) {
            let kept = loan.slice.room.min(in_use);
            in_use -= kept;
            if kept < loan.slice.room {
                loan.returned += loan.slice.room - kept;
                loan.slice = Slice {
                    room: kept,
                    rate: Part::ZERO,
                };
                cx.peers
                    .report(loan.lender, loan.run, self.report(&loan), Haste::Soon);
            }
            if kept > Amount::ZERO {
                self.borrowing.overdue.push(loan);
            }
        }
    }

    /// Gives back up to `excess` of what is borrowed. `held` is empty room
    /// that must stay empty here, for tokens that will come back.
    pub(super) fn release(
        &mut self,
        bucket: &mut Bucket<'_>,
        cx: &mut Context<'_>,
        mut excess: Slice,
        held: Grains,
        haste: Haste,
    ) {
        for at in (0..self.borrowing.loans.len()).rev() {
            let cut = Slice {
                room: Amount::ZERO,
                rate: excess.rate.min(self.borrowing.loans[at].slice.rate),
            };
            if cut != Slice::EMPTY {
                excess = excess.minus(cut);
                self.give_up(bucket, cx, at, cut, held, haste);
            }
        }
        // Room goes oldest first, which keeps standing room young without renewing it.
        while excess.room > Amount::ZERO
            && let Some(at) = self
                .borrowing
                .loans
                .iter()
                .position(|loan| loan.slice.room > Amount::ZERO)
        {
            let cut = Slice {
                room: excess.room.min(self.borrowing.loans[at].slice.room),
                rate: Part::ZERO,
            };
            excess = excess.minus(cut);
            self.give_up(bucket, cx, at, cut, held, haste);
        }
    }

    /// Gives up `cut` of one loan for good. The tokens that the remaining room does not hold go
    /// back with it.
    fn give_up(
        &mut self,
        bucket: &mut Bucket<'_>,
        cx: &mut Context<'_>,
        at: usize,
        cut: Slice,
        held: Grains,
        haste: Haste,
    ) {
        let room = bucket.quota.grains(cut.room);
        let overflow = bucket.on_hand() - (bucket.room() - room - held).max(Grains::ZERO);
        let returned = bucket.quota.amount(overflow).clamp(Amount::ZERO, cut.room);
        let loan = &mut self.borrowing.loans[at];
        loan.slice = loan.slice.minus(cut);
        loan.returned += returned;
        if cut != Slice::EMPTY {
            let (lender, run) = (loan.lender, loan.run);
            self.sources.returned(lender, returned, cut.rate);
            cx.peers
                .report(lender, run, self.report(&self.borrowing.loans[at]), haste);
        }
        if self.borrowing.loans[at].slice == Slice::EMPTY {
            self.borrowing.loans.remove(at);
        }
        let (tokens, valid_until) = (bucket.quota.grains(returned), self.borrowing.valid_until());
        bucket.reshape(
            |pool| (pool.borrowed, pool.valid_until) = (pool.borrowed.minus(cut), valid_until),
            |_| -tokens,
        );
    }

    fn report(&self, loan: &Borrowed) -> Report {
        Report {
            policy: self.tag,
            key: self.name.key.clone(),
            loan: loan.id,
            kept: loan.slice,
            returned: loan.returned,
        }
    }
}
