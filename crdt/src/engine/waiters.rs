//! Checks that wait for a loan.
//!
//! A waiter holds no token: it only keeps later checks from taking the ones that it needs. All of
//! its limits are charged at the instant that it is admitted, so giving up costs it nothing.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::Engine;
use crate::amount::{Amount, Grains};
use crate::ids::Name;
use crate::loans::DeskId;
use crate::table::{Assessment, IfShort, Turn};
use crate::time::Instant;
use crate::verdict::{Charge, Verdict, Verdicts};

/// How many waiters that cannot be served yet a cheaper or luckier one may pass.
const MOST_PASSED: usize = 8;

/// A check that the engine has yet to decide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

struct Part {
    name: Name,
    cost: u64,
    reserve: bool,
    /// Where it waits; `None` for a key that has no bucket.
    desk: Option<DeskId>,
    /// The view's deficit when it arrived, with the checks that were waiting then.
    ahead: Grains,
}

struct Waiter {
    parts: SmallVec<[Part; 1]>,
    arrived: Instant,
    deadline: Instant,
}

impl Waiter {
    fn charges(&self) -> SmallVec<[Charge<'_>; 2]> {
        let charges = self.parts.iter().map(|part| Charge {
            policy: part.name.policy,
            key: &part.name.key,
            cost: part.cost,
            reserve: part.reserve,
        });
        charges.collect()
    }
}

#[derive(Default)]
pub(super) struct Waiters {
    waiting: HashMap<Ticket, Waiter>,
    deadlines: BTreeSet<(Instant, Ticket)>,
    decided: VecDeque<(Ticket, Verdicts)>,
    last_ticket: u64,
}

impl Waiters {
    pub(super) fn len(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn next_deadline(&self) -> Instant {
        self.deadlines.first().map_or(Instant::MAX, |first| first.0)
    }
}

impl Engine {
    /// Takes a check that the table left undecided. It is decided within its policies'
    /// `max_wait`, or within `max_wait` here if that is shorter.
    pub fn enqueue(
        &mut self,
        now: Instant,
        charges: &[Charge<'_>],
        max_wait: Option<Duration>,
    ) -> Ticket {
        self.tick(now);
        self.waiters.last_ticket += 1;
        let ticket = Ticket(self.waiters.last_ticket);
        let can_wait =
            max_wait != Some(Duration::ZERO) && self.waiters.len() < self.settings.max_waiters;
        let if_short = if can_wait {
            IfShort::Wait
        } else {
            IfShort::Refuse
        };
        if !can_wait {
            // The check may be short only because a loan has ended and is still in the pool.
            self.review_desks();
        }
        if let Some(verdicts) = self
            .table
            .attempt(&self.now, charges, Turn::Arriving, if_short)
        {
            self.waiters.decided.push_back((ticket, verdicts));
            return ticket;
        }

        let (mut shortest, mut longest) = (Duration::MAX, Duration::ZERO);
        let mut parts = SmallVec::new();
        for &Charge {
            policy,
            key,
            cost,
            reserve,
        } in charges
        {
            let name = Name {
                policy,
                key: key.into(),
            };
            let mut ahead = Grains::ZERO;
            let desk = self.open_desk(name.clone()).filter(|&id| {
                let queued = self.with_desk(id, |desk, bucket, _| {
                    longest = longest.max(bucket.quota.max_wait);
                    if bucket.assess(cost, Turn::Arriving) != Assessment::Admit {
                        shortest = shortest.min(bucket.quota.max_wait);
                    }
                    desk.queue.push_back((ticket, cost));
                    ahead = bucket.view_deficit() + bucket.quota.cost(bucket.open_pool().waiting);
                    bucket.open_pool().waiting += cost;
                    // It is counted again when it is decided: demand that waits is worth overrating.
                    bucket.note_demand(cost);
                });
                queued.is_some()
            });
            parts.push(Part {
                name,
                cost,
                reserve,
                desk,
                ahead,
            });
        }
        let deadline = self.now + shortest.min(longest).min(max_wait.unwrap_or(Duration::MAX));
        self.waiters.deadlines.insert((deadline, ticket));
        self.waiters.waiting.insert(
            ticket,
            Waiter {
                parts,
                arrived: self.now,
                deadline,
            },
        );
        ticket
    }

    /// Withdraws a check that has not been decided.
    pub fn cancel(&mut self, now: Instant, ticket: Ticket) {
        self.tick(now);
        self.withdraw(ticket, false);
    }

    /// The next check that has been decided.
    pub fn poll_decided(&mut self) -> Option<(Ticket, Verdicts)> {
        self.waiters.decided.pop_front()
    }

    /// Takes a check out of the waiting, after it was `admitted` or before it is decided.
    fn withdraw(&mut self, ticket: Ticket, admitted: bool) -> Option<Waiter> {
        let waiter = self.waiters.waiting.remove(&ticket)?;
        self.waiters.deadlines.remove(&(waiter.deadline, ticket));
        for part in &waiter.parts {
            let Some(desk) = part.desk else { continue };
            self.with_desk(desk, |_, bucket, _| {
                let pool = bucket.open_pool();
                pool.waiting = pool.waiting.saturating_sub(part.cost);
                if admitted {
                    bucket.backdate(part.cost, bucket.now().since(waiter.arrived), part.ahead);
                }
            });
            self.desks.wake(desk, self.now);
        }
        Some(waiter)
    }

    /// Decides a waiter now, one way or the other.
    fn decide(&mut self, ticket: Ticket, turn: Turn) {
        let Some(waiter) = self.withdraw(ticket, false) else {
            return;
        };
        let verdicts = self
            .table
            .attempt(&self.now, &waiter.charges(), turn, IfShort::Refuse);
        self.waiters
            .decided
            .extend(verdicts.map(|verdicts| (ticket, verdicts)));
    }

    pub(super) fn expire_waiters(&mut self) {
        while let Some(&(_, ticket)) = self
            .waiters
            .deadlines
            .first()
            .filter(|first| first.0 <= self.now)
        {
            self.decide(ticket, Turn::Waiting);
        }
    }

    /// Admits the desk's waiters whose tokens have come, and refuses those whose tokens have gone.
    pub(super) fn serve_waiters(&mut self, id: DeskId) {
        if self
            .desks
            .get_mut(id)
            .is_none_or(|desk| desk.queue.is_empty())
        {
            return;
        }
        self.with_desk(id, |_, _, _| {});
        let mut passed = 0;
        while passed < MOST_PASSED
            && let Some(&(ticket, _)) = self
                .desks
                .get_mut(id)
                .and_then(|desk| desk.queue.get(passed))
        {
            if !self.try_serve(ticket) {
                passed += 1;
            } else if let Some(desk) = self.desks.get_mut(id) {
                desk.queue.remove(passed);
            }
        }
        // Others may have spent the tokens that the last in the queue were counting on.
        while passed > 0
            && let Some(Some((ticket, _))) = self.with_desk(id, |desk, bucket, _| {
                let overbooked = Amount::whole(bucket.open_pool().waiting) > bucket.view_level();
                desk.queue.pop_back_if(|_| overbooked)
            })
        {
            self.decide(ticket, Turn::Arriving);
        }
    }

    /// Says whether the check no longer waits.
    fn try_serve(&mut self, ticket: Ticket) -> bool {
        let Some(waiter) = self.waiters.waiting.get(&ticket) else {
            return true;
        };
        let Some(mut verdicts) =
            self.table
                .attempt(&self.now, &waiter.charges(), Turn::Waiting, IfShort::Wait)
        else {
            return false;
        };
        // The verdicts counted the check among those that still wait.
        for (verdict, part) in verdicts
            .iter_mut()
            .zip(&waiter.parts)
            .filter(|(verdict, _)| !verdict.exempt)
        {
            verdict.deficit =
                (verdict.deficit - verdict.scale.grains(part.cost)).max(Default::default());
        }
        self.withdraw(ticket, verdicts.iter().all(Verdict::is_allowed));
        self.waiters.decided.push_back((ticket, verdicts));
        true
    }

    /// Refuses the waiters that nobody can lend to and that own refill will not serve in time.
    pub(super) fn refuse_hopeless_waiters(&mut self, id: DeskId, served_at: Instant) {
        while let Some(&(ticket, _)) = self.desks.get_mut(id).and_then(|desk| desk.queue.front())
            && self
                .waiters
                .waiting
                .get(&ticket)
                .is_none_or(|waiter| waiter.deadline < served_at)
        {
            self.desks
                .get_mut(id)
                .and_then(|desk| desk.queue.pop_front());
            self.decide(ticket, Turn::Waiting);
        }
    }
}
