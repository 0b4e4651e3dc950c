//! How a request finds a node and gets its answer.

use std::time::Duration;

use compact_str::CompactString;
use driftgate_crdt::{Algorithm, Charge, Claim, Clock, PolicyId, Verdict};
use rand::seq::IndexedRandom;
use smallvec::SmallVec;

use super::{Cluster, Event};
use crate::check::{Nanos, nanos};

/// One charge of a request: the index of its policy, its key and its cost.
pub(crate) type Ask<'a> = (usize, &'a str, u64);

/// What became of a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Answer {
    pub node: usize,
    /// `None` if the node went away, or there was none.
    pub allowed: Option<bool>,
    /// `None` if it was allowed, or never fits.
    pub retry_after: Option<Duration>,
    /// The Unix time by which the node numbered fixed windows, if the request was under one.
    pub wall: Option<Duration>,
    /// When its permits end, if it has any.
    pub released: Option<Duration>,
}

impl Answer {
    fn none(node: usize) -> Self {
        Self {
            node,
            allowed: None,
            retry_after: None,
            wall: None,
            released: None,
        }
    }
}

/// A request that has no answer yet.
pub(super) struct Waiter {
    id: u64,
    asks: SmallVec<[(usize, CompactString, u64); 1]>,
    hold: Duration,
}

impl Waiter {
    fn asks(&self) -> SmallVec<[Ask<'_>; 4]> {
        (self.asks.iter())
            .map(|(policy, key, cost)| (*policy, key.as_str(), *cost))
            .collect()
    }
}

/// A request that a paused node has not seen yet.
pub(super) struct Queued(Waiter);

pub(super) struct Permit {
    /// Which of its host's processes granted it.
    start: u64,
    policy: PolicyId,
    key: CompactString,
    claim: Claim,
}

impl Cluster<'_> {
    /// Sends a node one request, charged `(policy, key, cost)` to all or none, and lets time pass
    /// until it is decided. A permit is held until its lease ends.
    ///
    /// # Panics
    /// If the scenario has no such policy.
    pub fn check(&mut self, node: usize, charges: &[(&str, &str, u64)]) -> bool {
        let policies = self.simulation.policies();
        let index = |name| policies.iter().position(|policy| policy.name() == name);
        let asks: Vec<_> = (charges.iter())
            .map(|&(policy, key, cost)| {
                (index(policy).expect("a policy of the scenario"), key, cost)
            })
            .collect();
        let end = nanos(self.simulation.duration()).max(self.elapsed()) + self.patience();
        let answer = self.submit(node, &asks, Duration::MAX).or_else(|id| {
            let mut answers = std::iter::from_fn(|| self.next_answer(end));
            answers
                .find(|answer| answer.0 == id)
                .map(|answer| answer.1)
                .ok_or(id)
        });
        answer.is_ok_and(|answer| answer.allowed == Some(true))
    }

    /// Longer than any check may wait on a running node.
    pub(crate) fn patience(&self) -> Nanos {
        let waits = self
            .simulation
            .policies()
            .iter()
            .map(|policy| policy.spec().max_wait.0);
        nanos(waits.max().unwrap_or_default() * 10 + Duration::from_secs(1))
    }

    /// The answer, or the id under which [`Self::next_answer`] will give it.
    #[inline]
    pub(crate) fn submit(
        &mut self,
        node: usize,
        asks: &[Ask<'_>],
        hold: Duration,
    ) -> Result<Answer, u64> {
        let Some(node) = self.route(node) else {
            return Ok(Answer::none(node));
        };
        if !self.hosts[node].paused
            && let Some(answer) = self.try_serve(node, asks, hold)
        {
            return Ok(answer);
        }
        self.last_request += 1;
        let owned = |&(policy, key, cost): &Ask<'_>| (policy, key.into(), cost);
        let waiter = Waiter {
            id: self.last_request,
            asks: asks.iter().map(owned).collect(),
            hold,
        };
        let host = &mut self.hosts[node];
        match &mut host.process {
            Some(_) if !host.paused => self.enqueue(node, waiter),
            Some(process) if process.queued.len() < self.simulation.settings.max_waiters => {
                process.queued.push(Queued(waiter))
            }
            _ => return Ok(Answer::none(node)),
        }
        Err(self.last_request)
    }

    #[inline]
    fn route(&mut self, node: usize) -> Option<usize> {
        let serves = |node: &usize| {
            self.hosts[*node]
                .process
                .as_ref()
                .is_some_and(|process| !process.leaving)
        };
        if serves(&node) {
            return Some(node);
        }
        let outage = self.simulation.faults.outage_from(node, self.elapsed());
        let heir = outage.and_then(|outage| outage.heirs.choose(&mut self.rng));
        let first = heir.copied().unwrap_or(node);
        (first..self.hosts.len()).chain(0..first).find(serves)
    }

    #[inline]
    fn try_serve(&mut self, node: usize, asks: &[Ask<'_>], hold: Duration) -> Option<Answer> {
        let host = &self.hosts[node];
        let process = host.process.as_ref()?;
        let (table, clock) = (process.engine.table(), host.clock.read(self.now));
        let answer = if let [(policy, key, cost)] = *asks {
            let verdict = table.try_check(&clock, process.policies[policy], key, cost)?;
            self.answer(node, asks, &[verdict], hold)
        } else {
            let verdicts = table.try_check_all(&clock, &charges(&process.policies, asks))?;
            self.answer(node, asks, &verdicts, hold)
        };
        self.set_timer(node, 0);
        Some(answer)
    }

    fn enqueue(&mut self, node: usize, waiter: Waiter) {
        let host = &mut self.hosts[node];
        if let Some(process) = &mut host.process {
            let now = host.clock.at(self.now);
            let ticket =
                process
                    .engine
                    .enqueue(now, &charges(&process.policies, &waiter.asks()), None);
            process.waiters.insert(ticket, waiter);
        }
        self.collect_answers(node);
        self.set_timer(node, 0);
    }

    pub(super) fn serve_queued(&mut self, node: usize) {
        let process = self.hosts[node].process.as_mut();
        let queued = process.map(|process| std::mem::take(&mut process.queued));
        for Queued(waiter) in queued.into_iter().flatten() {
            let answer = self.try_serve(node, &waiter.asks(), waiter.hold);
            match answer {
                Some(answer) => self.answers.push_back((waiter.id, answer)),
                None => self.enqueue(node, waiter),
            }
        }
    }

    pub(super) fn collect_answers(&mut self, node: usize) {
        while let Some(process) = &mut self.hosts[node].process
            && let Some((ticket, verdicts)) = process.engine.poll_decided()
        {
            let waiter =
                (process.waiters.remove(&ticket)).expect("an engine decides each ticket once");
            let answer = self.answer(node, &waiter.asks(), &verdicts, waiter.hold);
            self.answers.push_back((waiter.id, answer));
        }
    }

    /// Gives up on the requests that wait for a node.
    pub(crate) fn abandon_requests(&mut self, node: usize) {
        if let Some(process) = &mut self.hosts[node].process {
            let mut ids: Vec<_> = (process.waiters.drain().map(|(_, waiter)| waiter.id))
                .chain(process.queued.drain(..).map(|queued| queued.0.id))
                .collect();
            ids.sort_unstable();
            self.answers
                .extend(ids.into_iter().map(|id| (id, Answer::none(node))));
        }
    }

    #[inline]
    fn answer(
        &mut self,
        node: usize,
        asks: &[Ask<'_>],
        verdicts: &[Verdict],
        hold: Duration,
    ) -> Answer {
        let allowed = verdicts.iter().all(Verdict::is_allowed);
        let mut answer = Answer {
            allowed: Some(allowed),
            ..Answer::none(node)
        };
        if !allowed {
            answer.retry_after = verdicts.iter().filter_map(Verdict::retry_after).max();
            return answer;
        }
        let host = &self.hosts[node];
        let Some(process) = &host.process else {
            return answer;
        };
        for (&(policy, key, _), verdict) in asks.iter().zip(verdicts) {
            let spec = self.simulation.policies()[policy].spec();
            if spec.algorithm == Algorithm::FixedWindow {
                // Just after a boundary, the cheap clock may still be in the window before.
                let clock = host.clock.read(self.now);
                let is_behind = verdict.reset() <= clock.fine().since(clock.coarse());
                if is_behind || answer.wall.is_none() {
                    let now = if is_behind {
                        clock.coarse()
                    } else {
                        clock.fine()
                    };
                    answer.wall = Some(process.engine.table().unix_time(&now));
                }
            }
            if let Some(claim) = verdict.claim() {
                // A request ends with the process that serves it.
                let outage = self.simulation.faults.outage_from(node, self.elapsed());
                let gone = outage.map_or(Nanos::MAX, |outage| outage.during.from);
                answer.released = Some(
                    self.now()
                        .saturating_add(hold)
                        .min(Duration::from_nanos(gone)),
                );
                if hold < spec.lease.0 {
                    let permit = Permit {
                        start: host.starts,
                        policy: process.policies[policy],
                        key: key.into(),
                        claim,
                    };
                    self.events.push(
                        self.now + nanos(hold),
                        Event::Release(node, Box::new(permit)),
                    );
                }
            }
        }
        answer
    }

    pub(super) fn release(&mut self, node: usize, permit: &Permit) {
        let host = &self.hosts[node];
        if let Some(process) = host
            .process
            .as_ref()
            .filter(|_| host.starts == permit.start)
        {
            let clock = host.clock.read(self.now);
            process
                .engine
                .table()
                .settle(&clock, permit.policy, &permit.key, permit.claim, 0);
        }
    }
}

fn charges<'a>(policies: &[PolicyId], asks: &[Ask<'a>]) -> SmallVec<[Charge<'a>; 4]> {
    (asks.iter())
        .map(|&(policy, key, cost)| Charge {
            policy: policies[policy],
            key,
            cost,
            reserve: false,
        })
        .collect()
}
