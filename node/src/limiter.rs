//! The request path for one policy.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use driftgate_crdt::{Claim, PolicyId, PolicySpec, Table, Verdict};

use crate::{
    Charge, Decision, Decisions, Error, Node, clock::SystemClock, decision::Held, in_force::Current,
};

/// Checks keys against one policy. It is cheap to clone, and follows reloads. If one removes its
/// policy, it goes on enforcing the last version.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use driftgate::{Config, Node, PolicySpec};
///
/// let policy = PolicySpec::new("login", "2/min".parse()?);
/// let node = Node::start(Config::builder().policy(policy).build()?).await?;
/// let login = node.limiter("login")?;
///
/// assert!(login.check("alice").await.is_allowed());
/// assert!(login.check("alice").await.is_allowed());
/// let third = login.check("alice").await;
/// assert!(!third.is_allowed());
/// assert!(third.retry_after().is_some());
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Limiter {
    pub(crate) table: Arc<Table>,
    pub(crate) id: PolicyId,
    pub(crate) current: Arc<Current>,
    pub(crate) node: Node,
}

impl Limiter {
    /// Charges one token to `key`. See [`check_n`](Self::check_n).
    #[inline]
    pub fn check<'a>(&'a self, key: &'a str) -> impl Future<Output = Decision> + Send {
        self.check_n(key, 1)
    }

    /// Charges `cost` tokens to `key`, or nothing if it is refused.
    ///
    /// This nearly always completes at once. It waits, for at most the policy's `max_wait`, when
    /// the key has tokens left but this node has to borrow them. It also sleeps out a leaky
    /// bucket's delay, on the caller's tokio runtime.
    ///
    /// # Cancel safety
    /// A check that is dropped before it completes leaves nothing charged and no permit held.
    #[inline]
    pub fn check_n<'a>(&'a self, key: &'a str, cost: u64) -> impl Future<Output = Decision> + Send {
        Check {
            limiter: self,
            key,
            cost,
            waiting: None,
        }
    }

    /// Boxed, which keeps the future of `check` a few words long.
    #[cold]
    fn finish<'a>(&'a self, key: &'a str, cost: u64, so_far: Option<Decision>) -> Waiting<'a> {
        Box::pin(async move {
            let charges = [Charge::new(self, key).cost(cost)];
            let so_far = so_far.map(|decision| Decisions::from_iter([decision]));
            only(self.node.finish(&charges, so_far, None).await)
        })
    }

    /// Charges one token to `key` without waiting. See [`try_check_n`](Self::try_check_n).
    #[inline]
    pub fn try_check(&self, key: &str) -> Option<Decision> {
        self.try_check_n(key, 1)
    }

    /// Like [`check_n`](Self::check_n), but returns `None`, with nothing charged, where that would
    /// wait for a loan.
    #[inline(always)]
    pub fn try_check_n(&self, key: &str, cost: u64) -> Option<Decision> {
        match self.table.try_check(&SystemClock, self.id, key, cost) {
            Some(verdict) => Some(self.decision(verdict, key, self.is_shadow())),
            None => {
                // Unwrapped and wrapped again, so that only this decision passes through memory.
                let decision = self.undecided(key, cost)?;
                Some(decision)
            }
        }
    }

    /// A shadow policy never waits.
    #[cold]
    fn undecided(&self, key: &str, cost: u64) -> Option<Decision> {
        let charge = Charge::new(self, key).cost(cost);
        self.is_shadow().then(|| charge.in_shadow())
    }

    /// What a check of one token would say in this node's view. Nothing is charged.
    pub fn peek(&self, key: &str) -> Decision {
        self.peek_n(key, 1)
    }

    /// What a check of `cost` tokens would say in this node's view. Nothing is charged.
    pub fn peek_n(&self, key: &str, cost: u64) -> Decision {
        Decision {
            verdict: self.table.peek(&SystemClock, self.id, key, cost),
            shadow: self.is_shadow(),
            held: None,
        }
    }

    /// Charges an estimate, for work whose cost is known only afterwards. End the reservation
    /// with [`Decision::settle`] or [`Decision::refund`], within the policy's `lease`.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # use driftgate::{Config, Node, PolicySpec};
    /// # let policy = PolicySpec::new("tokens", "1000/day".parse()?);
    /// # let node = Node::start(Config::builder().policy(policy).build()?).await?;
    /// let tokens = node.limiter("tokens")?;
    /// let reservation = tokens.reserve("alice", 800).await;
    /// assert!(reservation.is_allowed());
    /// reservation.settle(300);
    /// assert_eq!(tokens.peek("alice").remaining(), 700);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn reserve(&self, key: &str, cost: u64) -> Decision {
        let charges = [Charge::new(self, key).cost(cost).reserve()];
        only(self.node.check_all(&charges).await)
    }

    /// Gives `key` tokens, up to a full quota. They add to the policy's bound; to take a charge
    /// back exactly, [`reserve`](Self::reserve) it and refund that.
    pub fn credit(&self, key: &str, tokens: u64) {
        self.table.credit(&SystemClock, self.id, key, tokens);
    }

    /// The limiter of one of the policy's plans. Each plan counts its keys apart.
    pub fn plan(&self, plan: &str) -> Result<Self, Error> {
        let id = self.table.policy_id(self.name(), Some(plan));
        let id = id.ok_or_else(|| Error::UnknownPlan {
            policy: self.name().to_owned(),
            plan: plan.to_owned(),
        })?;
        Ok(Self { id, ..self.clone() })
    }

    /// The policy's name.
    pub fn name(&self) -> &str {
        &self.current.name
    }

    /// The policy as it is now in force.
    pub fn spec(&self) -> Arc<PolicySpec> {
        self.current.spec.load_full()
    }

    #[inline]
    pub(crate) fn is_shadow(&self) -> bool {
        self.current.shadow.load(Relaxed)
    }

    #[inline]
    pub(crate) fn is_leaky(&self) -> bool {
        self.current.leaky.load(Relaxed)
    }

    /// Wraps a verdict, and takes charge of its claim.
    #[inline]
    pub(crate) fn decision(&self, verdict: Verdict, key: &str, shadow: bool) -> Decision {
        Decision {
            held: verdict.claim().map(|claim| self.hold(claim, key)),
            verdict,
            shadow,
        }
    }

    #[inline(never)]
    fn hold(&self, claim: Claim, key: &str) -> Box<Held> {
        Box::new(Held {
            table: self.table.clone(),
            policy: self.id,
            key: key.into(),
            claim,
            cost: claim.cost(),
        })
    }
}

type Waiting<'a> = Pin<Box<dyn Future<Output = Decision> + Send + 'a>>;

/// Written by hand because the body of an `async fn` cannot be made to inline, and handing a
/// decision back through memory takes a third as long as the check.
struct Check<'a> {
    limiter: &'a Limiter,
    key: &'a str,
    cost: u64,
    waiting: Option<Waiting<'a>>,
}

impl Future for Check<'_> {
    type Output = Decision;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Decision> {
        let (limiter, key, cost) = (self.limiter, self.key, self.cost);
        let waiting = match &mut self.waiting {
            Some(waiting) => waiting,
            none => {
                // Each arm builds its own decision, so that the first never passes through memory.
                let so_far = match limiter.table.try_check(&SystemClock, limiter.id, key, cost) {
                    Some(verdict) if verdict.delay().is_zero() => {
                        return Poll::Ready(limiter.decision(verdict, key, limiter.is_shadow()));
                    }
                    Some(verdict) => Some(limiter.decision(verdict, key, limiter.is_shadow())),
                    None => limiter.undecided(key, cost),
                };
                none.insert(limiter.finish(key, cost, so_far))
            }
        };
        Poll::Ready(ready!(waiting.as_mut().poll(cx)))
    }
}

fn only(decisions: Decisions) -> Decision {
    let decision = decisions.into_iter().next();
    decision.expect("one decision for each charge")
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Limiter").field(&self.name()).finish()
    }
}
