//! Bringing each desk together with its key, its messages and its timer.

use std::time::Duration;

use super::membership::Phase;
use super::{Engine, WORK_PER_STEP};
use crate::amount::Amount;
use crate::ids::{Name, NodeId, Run};
use crate::loans::{Context, Desk, DeskId, lender_term};
use crate::peers::Haste;
use crate::table::{Bucket, Mark};
use crate::time::Instant;
use crate::wire::{Ask, Grant, Message, Report};

/// Keys that run low are fetched this often at most, so that a burst of checks costs one review.
const LOW_GAP: Duration = Duration::from_millis(1);

/// The keys that the request path has marked as running low.
#[derive(Default)]
pub(super) struct LowKeys {
    /// The shards still to fetch them from.
    shards: Vec<u16>,
    /// The table is not asked for more before this.
    rested_at: Instant,
}

impl Engine {
    /// Runs `work` on a desk and its key, once the loans whose time is up have ended. `None` if
    /// the desk is closed or the key no longer has a bucket.
    pub(super) fn with_desk<R>(
        &mut self,
        id: DeskId,
        work: impl FnOnce(&mut Desk, &mut Bucket<'_>, &mut Context<'_>) -> R,
    ) -> Option<R> {
        let desk = self.desks.get_mut(id)?;
        let staying = matches!(self.membership.phase, Phase::Joining(_) | Phase::Seated);
        let mut cx = Context {
            now: self.now,
            peers: &mut self.peers,
            terms: self.sharing.terms(),
            roster: self.membership.agreement.proposed().filter(|_| staying),
            terms_version: self.sharing.version,
            farthest: self.membership.farthest,
            totals: &mut self.loan_totals,
            #[cfg(feature = "flaws")]
            flaw: self.flaw,
        };
        let name = desk.name.clone();
        self.table
            .with_key(self.now, name.policy, &name.key, |bucket| {
                // A check on another thread may have brought a later reading.
                cx.now = bucket.now();
                desk.end_loans(bucket, &mut cx);
                work(desk, bucket, &mut cx)
            })
    }

    pub(super) fn open_desk(&mut self, name: Name) -> Option<DeskId> {
        let tag = self.sharing.tag(name.policy)?;
        Some(self.desks.open(name, tag, self.now))
    }

    pub(super) fn next_low_fetch(&self) -> Instant {
        if !self.low.shards.is_empty() {
            self.now
        } else if self.table.has_marked(Mark::Low) {
            self.low.rested_at
        } else {
            Instant::MAX
        }
    }

    pub(super) fn fetch_low_keys(&mut self) {
        if self.low.shards.is_empty() && self.next_low_fetch() <= self.now {
            self.table
                .take_marked_shards(Mark::Low, &mut self.low.shards);
            self.low.rested_at = self.now + LOW_GAP;
        }
        let mut names = Vec::new();
        while names.len() < WORK_PER_STEP
            && let Some(shard) = self.low.shards.pop()
        {
            self.table
                .drain_marked(self.now, Mark::Low, shard, |bucket| {
                    names.push(Name {
                        policy: bucket.policy(),
                        key: bucket.key().clone(),
                    });
                });
        }
        for name in names {
            self.open_desk(name);
        }
    }

    pub(super) fn review_desks(&mut self) {
        for _ in 0..WORK_PER_STEP {
            let Some(id) = self.desks.pop_due(self.now) else {
                break;
            };
            self.serve_waiters(id);
            let Some(review) = self.with_desk(id, |desk, bucket, cx| desk.review(bucket, cx))
            else {
                self.desks.close(id);
                continue;
            };
            // A share that is about to be dealt is worth waiting for.
            if let Some(served_at) = review
                .unaided
                .filter(|_| self.membership.agreement.is_agreed())
            {
                self.refuse_hopeless_waiters(id, served_at);
            }
            match review.next {
                Some(next) => self
                    .desks
                    .wake(id, next.max(self.now + Duration::from_micros(50))),
                None => self.desks.close(id),
            }
        }
    }

    pub(super) fn take_ask(&mut self, from: NodeId, run: Run, ask: &Ask) {
        let grant = self.answers.get(run, ask.loan).unwrap_or_else(|| {
            let desk = self.sharing.id(ask.policy).and_then(|policy| {
                self.open_desk(Name {
                    policy,
                    key: ask.key.clone(),
                })
            });
            let grant = desk.and_then(|id| {
                self.with_desk(id, |desk, bucket, cx| desk.lend(bucket, cx, from, run, ask))
            });
            let grant = grant.unwrap_or(Grant::nothing(ask.loan, 0));
            self.answers.remember(
                run,
                grant,
                self.now + lender_term(self.settings.drift_window) * 2,
            );
            grant
        });
        self.peers.send(
            from,
            Message::Grant(grant),
            Haste::now_if(ask.urgent || grant.slice.rate.0 > 0),
        );
    }

    fn desk_of(&self, report: &Report) -> Option<DeskId> {
        self.desks.find(&Name {
            policy: self.sharing.id(report.policy)?,
            key: report.key.clone(),
        })
    }

    pub(super) fn take_report(&mut self, run: Run, report: &Report) {
        if let Some(id) = self.desk_of(report) {
            self.with_desk(id, |desk, bucket, cx| {
                desk.take_report(bucket, cx, run, report)
            });
            self.desks.wake(id, self.now);
        }
    }

    pub(super) fn take_renew(
        &mut self,
        from: NodeId,
        run: Run,
        report: &Report,
        round: u32,
        urgent: bool,
    ) {
        let grant = self.desk_of(report).and_then(|id| {
            self.with_desk(id, |desk, bucket, cx| {
                desk.take_report(bucket, cx, run, report);
                desk.renew(bucket, cx, run, report.loan, round)
            })
        });
        let grant = grant.unwrap_or(Grant::nothing(report.loan, round));
        self.peers
            .send(from, Message::Grant(grant), Haste::now_if(urgent));
    }

    pub(super) fn take_grant(&mut self, run: Run, grant: &Grant) {
        self.with_desk(grant.loan.desk, |desk, bucket, cx| {
            desk.take_grant(bucket, cx, run, grant)
        });
        self.desks.wake(grant.loan.desk, self.now);
    }

    pub(super) fn take_restocked(&mut self, from: NodeId, id: DeskId, spare: Amount) {
        if let Some(desk) = self.desks.get_mut(id).filter(|desk| !desk.queue.is_empty()) {
            desk.take_restocked(from, spare, self.now);
            self.desks.wake(id, self.now);
        }
    }

    pub(super) fn take_recall(&mut self, id: DeskId, needy: NodeId) {
        self.with_desk(id, |desk, _, cx| desk.take_recall(cx, needy));
        self.desks.wake(id, self.now);
    }
}
