//! The one rule engine: from a request's head to its outcome.

mod compiled;
mod once;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::{ArcSwap, Guard};
use driftgate_crdt::Algorithm;
use http::HeaderValue;
use parking_lot::Mutex;
use smallvec::SmallVec;

use self::compiled::Compiled;
use self::once::{Memory, Waivers};
use super::answer::{Cause, Reading, Readings};
use super::reservation::Reserved;
use super::rules::{Bill, Line, RuleSet};
use super::{Answer, RequestHead, Rule, RuleError};
use crate::{Charge, Decision, Decisions, Node};

/// Applies a node's rules to requests. It follows reloads by itself.
///
/// Clones share their memory of stamps and idempotency keys, so make one and clone it.
/// [`Node::layer`] is a gate in front of a tower service; use one directly where a request is only
/// described, as in forward authentication.
#[derive(Clone)]
pub struct Gate(Arc<Shared>);

struct Shared {
    node: Node,
    /// The rules from code, which outlast reloads.
    own_rules: Vec<Rule>,
    compiled: ArcSwap<Compiled>,
    compiling: Mutex<()>,
    memory: Memory,
    warned_of_address: AtomicBool,
    warned_of_proxy: AtomicBool,
}

/// What became of a request. Dropping it frees the request's concurrency permits.
#[derive(Debug, Default)]
#[must_use = "a request must not go ahead unless its answer allows it"]
pub struct Outcome {
    /// What to tell the client.
    pub answer: Answer,
    /// For the [`STAMP_HEADER`](super::STAMP_HEADER) of the request to the next tier. It is not
    /// for the client.
    pub stamp: Option<HeaderValue>,
    pub(super) permits: Vec<Decision>,
    pub(super) reserved: Vec<Reserved>,
}

impl Outcome {
    fn of(answer: Answer) -> Self {
        Self {
            answer,
            ..Self::default()
        }
    }
}

/// How far a request gets without waiting.
pub(super) enum Begun {
    /// It is allowed, and has no stamp, permit or reservation. Nearly every request ends here.
    Admitted(Answer),
    Decided(Outcome),
    Waiting(Pending),
}

/// An outcome that has to wait for a loan or for a leaky bucket.
pub(super) type Pending = Pin<Box<dyn Future<Output = Outcome> + Send>>;

/// Whether the caller keeps an outcome for as long as its request runs. Only then does a permit
/// mean anything to a later tier.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Permits {
    Kept,
    Dropped,
}

impl Node {
    /// A gate for this node's `[[rule]]` tables.
    pub fn gate(&self) -> Gate {
        Gate::new(self.clone(), Vec::new())
    }
}

impl Gate {
    fn new(node: Node, own_rules: Vec<Rule>) -> Self {
        Self(Arc::new(Shared {
            compiled: ArcSwap::from_pointee(Compiled::new(&node, &own_rules)),
            compiling: Mutex::new(()),
            memory: Memory::default(),
            warned_of_address: AtomicBool::new(false),
            warned_of_proxy: AtomicBool::new(false),
            own_rules,
            node,
        }))
    }

    pub(super) fn with_rules(&self, rules: Vec<Rule>) -> Result<Self, RuleError> {
        RuleSet::validate(&rules, &self.0.node.policies())?;
        let all = self.0.own_rules.iter().cloned().chain(rules);
        Ok(Self::new(self.0.node.clone(), all.collect()))
    }

    /// Charges `request` to every rule that it matches, or to none. It is cancel-safe.
    pub async fn check(&self, request: &RequestHead<'_>) -> Outcome {
        let begun = self.begin(&self.current(), request, Permits::Dropped);
        match begun {
            Begun::Admitted(answer) => Outcome::of(answer),
            Begun::Decided(outcome) => outcome,
            Begun::Waiting(pending) => pending.await,
        }
    }

    #[inline]
    pub(super) fn current(&self) -> Guard<Arc<Compiled>> {
        let compiled = self.0.compiled.load();
        if compiled.version == self.0.node.config_version() {
            compiled
        } else {
            self.recompile()
        }
    }

    #[cold]
    fn recompile(&self) -> Guard<Arc<Compiled>> {
        let Shared {
            node,
            own_rules,
            compiled,
            ..
        } = &*self.0;
        let _compiling = self.0.compiling.lock();
        if compiled.load().version != node.config_version() {
            compiled.store(Arc::new(Compiled::new(node, own_rules)));
        }
        compiled.load()
    }

    /// Decides at once, as nearly always, or else gives what to wait for.
    ///
    /// Decisions are large, so on the way to [`Begun::Admitted`] they are read where they lie.
    pub(super) fn begin(
        &self,
        compiled: &Arc<Compiled>,
        request: &RequestHead<'_>,
        permits: Permits,
    ) -> Begun {
        let http = &compiled.config.http;
        let mut bill = Bill::new();
        if compiled.rules.bill(request, http, &mut bill).is_err() {
            return Begun::Decided(self.no_address());
        }
        let waivers = self.0.memory.waive(compiled, request, &mut bill);
        let decided = match &bill[..] {
            [line] if waivers.is_none() && !compiled.rule(line).reserves() => {
                let limiter = compiled.target(line).limiter(line);
                match limiter.try_check_n(&line.key, line.cost) {
                    Some(ref only) if is_plain(only) => {
                        let readings = [reading(compiled, line, only)];
                        return Begun::Admitted(Answer::admitted(http, &readings));
                    }
                    other => other.map(|only| Decisions::from_iter([only])),
                }
            }
            lines => {
                let mut charges = SmallVec::<[_; 4]>::new();
                charges.extend(lines.iter().map(|line| charge(compiled, line)));
                match self.0.node.try_check_all(&charges) {
                    Some(ref all) if waivers.is_none() && all.iter().all(is_plain) => {
                        let mut readings = Readings::new();
                        read_all(compiled, lines, all, &mut readings);
                        return Begun::Admitted(Answer::admitted(http, &readings));
                    }
                    other => other,
                }
            }
        };
        match decided {
            Some(decisions) if decisions.delay().is_zero() => {
                if !decisions.is_allowed() {
                    self.notice_unlisted_proxy(compiled, request, &bill);
                }
                Begun::Decided(self.conclude(compiled, &bill, decisions, waivers, permits))
            }
            _ => Begun::Waiting(self.wait(compiled, &bill, decided, waivers, permits)),
        }
    }

    #[cold]
    fn wait(
        &self,
        compiled: &Arc<Compiled>,
        bill: &[Line<'_>],
        decided: Option<Decisions>,
        waivers: Option<Box<Waivers>>,
        permits: Permits,
    ) -> Pending {
        let (gate, compiled) = (self.clone(), Arc::clone(compiled));
        let bill: Vec<_> = bill.iter().cloned().map(Line::into_owned).collect();
        Box::pin(async move {
            let charges: Vec<_> = bill.iter().map(|line| charge(&compiled, line)).collect();
            let decisions = gate.0.node.finish(&charges, decided, None).await;
            gate.conclude(&compiled, &bill, decisions, waivers, permits)
        })
    }

    fn conclude(
        &self,
        compiled: &Compiled,
        bill: &[Line<'_>],
        decisions: Decisions,
        waivers: Option<Box<Waivers>>,
        permits: Permits,
    ) -> Outcome {
        let mut readings = Readings::new();
        read_all(compiled, bill, &decisions, &mut readings);
        if let Some(waivers) = &waivers {
            readings.extend(waivers.repeated.iter().map(|line| peek(compiled, line)));
        }
        let mut outcome = Outcome::of(Answer::render(&compiled.config.http, &readings));
        let allowed = outcome.answer.is_allowed();
        if let Some(waivers) = waivers {
            outcome.stamp = self
                .0
                .memory
                .conclude(compiled, bill, *waivers, allowed, permits);
        }
        if allowed && decisions.iter().any(Decision::is_held) {
            for (line, decision) in bill.iter().zip(decisions).filter(|(_, d)| d.is_held()) {
                let policy = &compiled.target(line).spec;
                if policy.algorithm == Algorithm::Concurrency {
                    outcome.permits.push(decision);
                } else {
                    outcome.reserved.push(Reserved {
                        policy: Arc::clone(policy),
                        paid: line.paid,
                        decision,
                    });
                }
            }
        }
        outcome
    }

    /// Refuses a request for want of capacity. It is charged nothing, but is told its quota.
    #[cold]
    pub(super) fn shed(&self, compiled: &Compiled, request: &RequestHead<'_>) -> Outcome {
        let mut bill = Bill::new();
        if compiled
            .rules
            .bill(request, &compiled.config.http, &mut bill)
            .is_err()
        {
            return self.no_address();
        }
        let readings: Vec<_> = bill.iter().map(|line| peek(compiled, line)).collect();
        Outcome::of(Answer::render(&compiled.config.http, &readings).refused_for(Cause::Overloaded))
    }

    #[cold]
    fn no_address(&self) -> Outcome {
        if !self.0.warned_of_address.swap(true, Ordering::Relaxed) {
            tracing::error!("answering 500. {}", Cause::NoAddress.detail());
        }
        Outcome::of(Answer::default().refused_for(Cause::NoAddress))
    }

    #[cold]
    fn notice_unlisted_proxy(
        &self,
        compiled: &Compiled,
        request: &RequestHead<'_>,
        bill: &[Line<'_>],
    ) {
        let warned = &self.0.warned_of_proxy;
        if !warned.load(Ordering::Relaxed)
            && bill.iter().any(|line| line.scope == "ip")
            && request.is_from_unlisted_proxy(&compiled.config.http)
            && !warned.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(
                "refused a forwarded request from a private address. If that is your proxy, all its \
                 clients share one key until it is listed in [http] trusted_proxies"
            );
        }
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate").finish_non_exhaustive()
    }
}

/// Whether a request may go ahead at once, and leaves nothing to be ended.
#[inline]
fn is_plain(decision: &Decision) -> bool {
    decision.is_allowed() && !decision.is_held() && decision.delay().is_zero()
}

#[inline]
fn charge<'a>(compiled: &'a Compiled, line: &'a Line<'_>) -> Charge<'a> {
    let limiter = compiled.target(line).limiter(line);
    let charge = Charge::new(limiter, &line.key).cost(line.cost.saturating_sub(line.paid));
    if compiled.rule(line).reserves() {
        charge.reserve()
    } else {
        charge
    }
}

#[inline]
fn read_all<'a>(
    compiled: &'a Compiled,
    bill: &[Line<'_>],
    decisions: &[Decision],
    readings: &mut Readings<'a>,
) {
    for (line, decision) in bill.iter().zip(decisions) {
        readings.push(reading(compiled, line, decision));
    }
}

#[inline]
fn reading<'a>(compiled: &'a Compiled, line: &Line<'_>, decision: &Decision) -> Reading<'a> {
    let target = compiled.target(line);
    let mut reading = Reading::new(&target.spec, decision);
    reading.label = Some(&target.label);
    reading.scope = line.scope;
    reading
}

fn peek<'a>(compiled: &'a Compiled, line: &Line<'_>) -> Reading<'a> {
    let decision = compiled.target(line).limiter(line).peek_n(&line.key, 0);
    reading(compiled, line, &decision).uncharged()
}
