//! Puts a real run before the simulator's checker.
//!
//! A decision is only known to lie between sending and the reply, so the checker counts an excess
//! only if every such timing has it.

use std::time::Duration;

use driftgate_crdt::{Algorithm, Quota};
use driftgate_sim::check::{Charge, Checker, Outcome, PolicyRules, Report, Request, Rule, Term};
use serde::Serialize;

use super::drive::Run;
use super::workload::Workload;

/// How far a node's numbering of fixed windows may be from this machine's clock.
const WALL_CLOCK_DOUBT: Duration = Duration::from_millis(10);

/// Judges the requests for which `chosen` holds. `faults` are terms that add to the bound.
pub fn judge(
    workload: &Workload,
    run: &Run,
    faults: &[Term],
    chosen: impl Fn(usize) -> bool,
) -> Report {
    // A bucket's clock steps are a term of its bound. A window's only blur when it was decided.
    let doubt = workload
        .lanes
        .iter()
        .map(|lane| lane.policy.quota())
        .map(|quota| match quota.algorithm() {
            Algorithm::FixedWindow => quota.clock_step() + WALL_CLOCK_DOUBT,
            Algorithm::SlidingWindow => quota.clock_step(),
            _ => Duration::ZERO,
        });
    let doubt = doubt.max().unwrap_or_default();
    let records = run
        .records
        .iter()
        .enumerate()
        .filter(|&(index, _)| chosen(index));
    let requests = records.map(|(index, record)| {
        let outcome = Outcome {
            allowed: record.answer.map(|answer| answer.allowed),
            waited: record.pending.then(|| record.replied - record.sent),
            ..Outcome::between(
                record.sent.saturating_sub(doubt),
                record.replied + doubt,
                false,
            )
        };
        (index, record.sent, outcome)
    });
    check(workload, run.epoch, faults, requests).0
}

/// The first `count` requests at the trace's own times, before the central limiter alone: its
/// report, and its decision on each.
pub fn as_written(workload: &Workload, count: usize) -> (Report, Vec<bool>) {
    let requests =
        workload.trace().requests()[..count]
            .iter()
            .enumerate()
            .map(|(index, request)| {
                let time = Duration::from_nanos(request.time);
                (index, time, Outcome::at(time, false))
            });
    check(
        workload,
        workload.trace().epoch().unwrap_or_default(),
        &[],
        requests,
    )
}

fn check(
    workload: &Workload,
    epoch: Duration,
    faults: &[Term],
    requests: impl Iterator<Item = (usize, Duration, Outcome)>,
) -> (Report, Vec<bool>) {
    let mut checker = Checker::new(epoch);
    let add_terms = |quota: &Quota, rule: &mut Rule| {
        rule.terms
            .extend(faults.iter().cloned().chain(clock_steps(quota)));
    };
    let rules = workload
        .lanes
        .iter()
        .map(|lane| PolicyRules::new(&mut checker, &lane.policy, add_terms));
    let rules: Vec<_> = rules.collect();
    let (mut charges, mut central) = (Vec::new(), Vec::new());
    for (index, time, outcome) in requests {
        charges.clear();
        charges.extend(
            workload
                .charges(index)
                .zip(&rules)
                .filter_map(|(charge, rules)| {
                    Some(Charge {
                        rule: rules.for_key(charge.key)?,
                        key: charge.key,
                        cost: charge.cost,
                    })
                }),
        );
        central.push(checker.record(&Request::new(time, &charges), outcome));
    }
    (checker.finish(), central)
}

fn clock_steps(quota: &Quota) -> Option<Term> {
    quota.algorithm().is_bucket().then(|| Term {
        cause: "the clock ticks in steps".to_owned(),
        from: Duration::ZERO,
        until: Duration::MAX,
        tokens: quota.limit().per_second() * quota.clock_step().as_secs_f64(),
        rate: 0.0,
    })
}

/// How far the nodes' views were from the true level, in tokens, either way.
#[derive(Serialize)]
pub struct Drift {
    pub p50: u64,
    pub p99: u64,
    pub max: u64,
}

/// Compares what each reply said remained under the first policy with what all admissions so far
/// had left. Only a bucket has a level.
pub fn drift(workload: &Workload, run: &Run) -> Option<Drift> {
    let lane =
        Some(&workload.lanes[0]).filter(|lane| lane.policy.quota().algorithm().is_bucket())?;
    let mut by_reply: Vec<usize> = (0..run.records.len()).collect();
    by_reply.sort_by_key(|&index| run.records[index].replied);
    let mut spent = vec![(0.0, Duration::ZERO); lane.trace.keys().len()];
    let mut errors = Vec::new();
    for index in by_reply {
        let (record, charge) = (run.records[index], lane.charge(index));
        let (Some(answer), Some(quota)) = (record.answer, charge.quota) else {
            continue;
        };
        let (tokens, at) = &mut spent[lane.trace.requests()[index].key as usize];
        let refill = quota.limit().per_second() * (record.replied - *at).as_secs_f64();
        *tokens = f64::max(*tokens - refill, 0.0)
            + if answer.allowed {
                charge.cost as f64
            } else {
                0.0
            };
        *at = record.replied;
        let level = (quota.burst() as f64 - *tokens) as u64;
        errors.extend(answer.remaining.map(|remaining| remaining.abs_diff(level)));
    }
    errors.sort_unstable();
    let max = *errors.last()?;
    Some(Drift {
        p50: errors[errors.len() / 2],
        p99: errors[errors.len() * 99 / 100],
        max,
    })
}
