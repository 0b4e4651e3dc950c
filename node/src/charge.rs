//! Several limits on one request, charged all or none.

use std::{sync::Arc, time::Duration};

use driftgate_crdt::{Algorithm, Verdicts};
use smallvec::SmallVec;

use crate::{Decision, Decisions, Limiter, Node, clock::SystemClock};

/// What one request costs under one policy.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # use driftgate::{Charge, Config, Node, PolicySpec};
/// # let config = Config::builder()
/// #     .policy(PolicySpec::new("user", "5/h".parse()?))
/// #     .policy(PolicySpec::new("tenant", "10/h".parse()?));
/// # let node = Node::start(config.build()?).await?;
/// let (user, tenant) = (node.limiter("user")?, node.limiter("tenant")?);
/// let charges = [Charge::new(&user, "alice").cost(3), Charge::new(&tenant, "acme").cost(3)];
///
/// assert!(node.check_all(&charges).await.is_allowed());
/// assert!(!node.check_all(&charges).await.is_allowed());
/// // The user's limit refused the second request, so the tenant did not pay for it.
/// assert_eq!(tenant.peek("acme").remaining(), 7);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Charge<'a> {
    limiter: &'a Limiter,
    key: &'a str,
    cost: u64,
    reserve: bool,
    /// Read once, so that a reload cannot change a charge's part while it is being decided.
    shadow: bool,
}

impl<'a> Charge<'a> {
    /// One token of `key`'s quota.
    #[inline]
    pub fn new(limiter: &'a Limiter, key: &'a str) -> Self {
        Self {
            limiter,
            key,
            cost: 1,
            reserve: false,
            shadow: limiter.is_shadow(),
        }
    }

    /// Sets the number of tokens.
    #[inline]
    pub fn cost(self, cost: u64) -> Self {
        Self { cost, ..self }
    }

    /// Makes the cost an estimate, as [`Limiter::reserve`] does.
    #[inline]
    pub fn reserve(self) -> Self {
        Self {
            reserve: true,
            ..self
        }
    }

    #[inline]
    fn plain(&self) -> driftgate_crdt::Charge<'a> {
        driftgate_crdt::Charge {
            policy: self.limiter.id,
            key: self.key,
            cost: self.cost,
            reserve: self.reserve,
        }
    }

    /// Charges a shadow policy, apart from the others and without waiting. A loan that it needs
    /// is awaited in the background, so that its counts are those of an enforced policy.
    #[cold]
    pub(crate) fn in_shadow(&self) -> Decision {
        let Self { limiter, key, .. } = *self;
        let charges = [self.plain()];
        if let Some(verdicts) = limiter.table.try_check_all(&SystemClock, &charges) {
            return limiter.decision(verdicts[0], key, true);
        }
        let decision = self.peek();
        // A permit has to end with its request, which a permit that comes later would not.
        if decision.algorithm() != Algorithm::Concurrency {
            let unreserved = [driftgate_crdt::Charge {
                reserve: false,
                ..self.plain()
            }];
            let core = limiter.node.core();
            core.drive(|engine, now| engine.enqueue(now, &unreserved, None));
        }
        decision
    }

    fn peek(&self) -> Decision {
        let mut decision = self.limiter.peek_n(self.key, self.cost);
        decision.shadow = self.shadow;
        decision
    }
}

impl std::fmt::Debug for Charge<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Charge")
            .field("policy", &self.limiter.name())
            .field("cost", &self.cost)
            .finish_non_exhaustive()
    }
}

impl Node {
    /// Charges one request to several limits: to all of them, or to none if any refuses it.
    /// Waiting and cancelling are as for [`Limiter::check_n`].
    ///
    /// # Panics
    /// If a charge's limiter belongs to another node.
    pub async fn check_all(&self, charges: &[Charge<'_>]) -> Decisions {
        self.check_all_until(charges, None).await
    }

    /// Like [`check_all`](Self::check_all), but waits for loans no longer than `max_wait`.
    pub async fn check_all_within(&self, charges: &[Charge<'_>], max_wait: Duration) -> Decisions {
        self.check_all_until(charges, Some(max_wait)).await
    }

    /// Like [`check_all`](Self::check_all), but returns `None`, with nothing charged, where that
    /// would wait for a loan.
    #[inline]
    pub fn try_check_all(&self, charges: &[Charge<'_>]) -> Option<Decisions> {
        let table = &self.core().table;
        let foreign = |charge: &Charge| !Arc::ptr_eq(&charge.limiter.table, table);
        assert!(!charges.iter().any(foreign), "a limiter of another node");
        if let [only @ Charge { reserve: false, .. }] = charges {
            let decision = only.limiter.try_check_n(only.key, only.cost)?;
            let mut decisions = Decisions::default();
            decisions.push(decision);
            return Some(decisions);
        }
        let mut decisions = Decisions::default();
        decisions.reserve(charges.len());
        let keep = |verdict| {
            decisions.push(Decision {
                verdict,
                shadow: false,
                held: None,
            });
        };
        let is_plain = |charge: &Charge| !charge.shadow && !charge.reserve;
        if charges.iter().all(is_plain)
            && table.try_admit_all(&SystemClock, charges.iter().map(Charge::plain), keep)
        {
            return Some(decisions);
        }
        let verdicts = table.try_check_all(&SystemClock, &enforced(charges))?;
        Some(assemble(charges, verdicts))
    }

    async fn check_all_until(&self, charges: &[Charge<'_>], wait: Option<Duration>) -> Decisions {
        // A leaky bucket's delay can be cancelled, and the other charges must then be refunded.
        let may_delay = charges.len() > 1 && charges.iter().any(|one| one.limiter.is_leaky());
        let slow = match (!may_delay).then(|| self.try_check_all(charges)).flatten() {
            Some(decisions) if decisions.delay().is_zero() => return decisions,
            so_far => Box::pin(self.finish(charges, so_far, wait)),
        };
        slow.await
    }

    /// The parts of a check that take time: waiting for loans, then a leaky bucket's delay.
    ///
    /// Until the caller has its answer the charges are only reserved, because a reservation can be
    /// refunded exactly, however much later the check is cancelled.
    pub(crate) async fn finish(
        &self,
        charges: &[Charge<'_>],
        so_far: Option<Decisions>,
        max_wait: Option<Duration>,
    ) -> Decisions {
        let reserved: SmallVec<[_; 4]> = charges.iter().map(|one| one.reserve()).collect();
        let decisions = match so_far.or_else(|| self.try_check_all(&reserved)) {
            Some(decisions) => decisions,
            None => {
                let verdicts = self.core().decide(&enforced(&reserved), max_wait).await;
                assemble(&reserved, verdicts)
            }
        };
        let delay = decisions.delay();
        let mut pacing = Pacing { charges, decisions };
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let mut decisions = std::mem::take(&mut pacing.decisions);
        for (charge, decision) in charges.iter().zip(decisions.iter_mut()) {
            if !charge.reserve && decision.algorithm() != Algorithm::Concurrency {
                decision.held = None;
            }
        }
        decisions
    }
}

#[inline]
fn enforced<'a>(charges: &[Charge<'a>]) -> SmallVec<[driftgate_crdt::Charge<'a>; 4]> {
    let enforced = charges.iter().filter(|charge| !charge.shadow);
    enforced.map(Charge::plain).collect()
}

/// Pairs the enforced charges with their verdicts, and charges the shadow ones if those allow it.
#[inline]
fn assemble(charges: &[Charge<'_>], verdicts: Verdicts) -> Decisions {
    let admitted = verdicts.iter().all(|verdict| verdict.is_allowed());
    let mut verdicts = verdicts.into_iter();
    let decide = |charge: &Charge| match (charge.shadow, admitted) {
        (false, _) => {
            let verdict = verdicts.next().expect("one verdict for each charge");
            charge.limiter.decision(verdict, charge.key, false)
        }
        (true, true) => charge.in_shadow(),
        (true, false) => charge.peek(),
    };
    charges.iter().map(decide).collect()
}

/// An admitted request that is being held back. If its caller gives up, it is refunded.
struct Pacing<'a> {
    charges: &'a [Charge<'a>],
    decisions: Decisions,
}

impl Drop for Pacing<'_> {
    fn drop(&mut self) {
        let decisions = std::mem::take(&mut self.decisions);
        for (charge, decision) in self.charges.iter().zip(decisions) {
            if decision.is_held() {
                decision.refund();
            } else if !decision.delay().is_zero() {
                // While a request is in its queue, a leaky bucket spills no refill, so this is exact.
                charge.limiter.credit(charge.key, charge.cost);
            }
        }
    }
}
