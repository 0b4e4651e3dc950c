//! The result of a run, as data and as a short table.

use std::fmt;
use std::time::Duration;

use driftgate_crdt::text::Span;
use serde::Serialize;

use super::series::{Drift, Recorder, Series};
use crate::check::{Checker, PolicyRules, Report, RuleReport};
use crate::{Sent, Simulation};

/// The most terms, rules and clients that the table shows; the JSON has them all.
const SHOWN: usize = 8;

/// The result of a run.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Summary {
    /// The seed.
    pub seed: u64,
    /// The scenario's duration, in seconds.
    pub duration: f64,
    /// The size of the fleet.
    pub nodes: usize,
    // The headlines of `measures`, for readers of the JSON.
    within_bound: bool,
    overshoot: f64,
    shortfall: f64,
    /// What the checker measured.
    #[serde(flatten)]
    pub measures: Report,
    /// The bound on each policy's usual quota, term by term.
    pub bound: Vec<BoundTerm>,
    /// How far the nodes' views were from the truth.
    pub drift: Drift,
    /// What the nodes sent each other.
    pub chatter: Chatter,
    /// The run over time.
    #[serde(skip)]
    pub series: Series,
}

/// One term of a policy's bound.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct BoundTerm {
    /// The policy.
    pub policy: String,
    /// The cause, in words.
    pub cause: String,
    /// It adds to the intervals that overlap the time from this second...
    pub from: f64,
    /// ...to this one.
    pub until: f64,
    /// The most tokens that it adds to one of them.
    pub tokens: f64,
}

/// What the nodes sent each other.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Chatter {
    /// The totals.
    #[serde(flatten)]
    pub sent: Sent,
    /// The limiter's messages for each request.
    pub messages_per_request: f64,
    /// The limiter's bytes for each request.
    pub bytes_per_request: f64,
    /// The limiter's messages that a node sends in a second.
    pub messages_per_node_second: f64,
    /// The limiter's bytes that a node sends in a second.
    pub bytes_per_node_second: f64,
    /// The part of those bytes that goes to another region.
    pub cross_region_bytes_per_node_second: f64,
}

impl Summary {
    pub(super) fn new(
        simulation: &Simulation,
        checker: Checker,
        rules: &[PolicyRules],
        recorder: Recorder,
        sent: Sent,
        dropped_keys: u64,
    ) -> Self {
        let run = simulation.duration();
        let mut bound = Vec::new();
        for rules in rules {
            let rule = checker.rule(rules.usual());
            let mut add = |cause: &str, from: Duration, until: Duration, tokens| {
                let (policy, cause) = (rule.name.clone(), cause.to_owned());
                bound.push(BoundTerm {
                    policy,
                    cause,
                    from: from.as_secs_f64(),
                    until: until.min(run).as_secs_f64(),
                    tokens,
                });
            };
            add("the overshoot setting", Duration::ZERO, run, rule.overshoot);
            for term in rule.terms.iter().filter(|term| term.from <= run) {
                add(&term.cause, term.from, term.until, rule.worth(term, run));
            }
            if dropped_keys > 0 {
                let cause = format!("full tables dropped {dropped_keys} keys in use");
                add(
                    &cause,
                    Duration::ZERO,
                    run,
                    dropped_keys as f64 * (rule.burst as f64 + rule.overshoot),
                );
            }
        }

        // How often a full table drops a key is the one term that only the run can tell.
        let sizes: Vec<_> = (checker.rules())
            .map(|rule| {
                (
                    rule.burst.max(1) as f64,
                    rule.burst as f64 + rule.overshoot,
                    rule.ceiling(run),
                )
            })
            .collect();
        let mut measures = checker.finish();
        for (report, (burst, whole, ceiling)) in measures.rules.iter_mut().zip(sizes) {
            let dropped = dropped_keys as f64 * whole;
            report.bound = (ceiling + dropped) / burst;
            report.breach.take_if(|breach| breach.excess <= dropped);
        }

        let nodes = simulation.nodes().len();
        let requests = measures.requests.offered.max(1) as f64;
        let node_seconds = nodes as f64 * run.as_secs_f64().max(1e-3);
        let (messages, bytes) = (sent.limiter.messages as f64, sent.limiter.bytes as f64);
        let (series, drift) = recorder.finish();
        Self {
            seed: simulation.seed,
            duration: run.as_secs_f64(),
            nodes,
            within_bound: measures.within_bound(),
            overshoot: measures.overshoot(),
            shortfall: measures.shortfall(),
            measures,
            bound,
            drift,
            chatter: Chatter {
                sent,
                messages_per_request: messages / requests,
                bytes_per_request: bytes / requests,
                messages_per_node_second: messages / node_seconds,
                bytes_per_node_second: bytes / node_seconds,
                cross_region_bytes_per_node_second: sent.cross_region.bytes as f64 / node_seconds,
            },
            series,
        }
    }

    /// Whether every interval of every key kept the bound.
    pub fn within_bound(&self) -> bool {
        self.within_bound
    }

    fn write_rules(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let used = |rule: &&RuleReport| rule.requests.offered > 0;
        let rules = || self.measures.rules.iter().filter(used);
        let width = rules()
            .map(|rule| rule.name.len())
            .max()
            .unwrap_or(0)
            .max(6);
        writeln!(
            f,
            "{:width$}    offered   admitted    central  shortfall  overshoot      bound",
            "policy"
        )?;
        for rule in rules() {
            let requests = rule.requests;
            let [shortfall, overshoot, bound] =
                [rule.shortfall, rule.overshoot, rule.bound].map(|part| part * 100.0);
            writeln!(
                f,
                "{:width$} {:>10} {:>10} {:>10} {shortfall:>9.2}% {overshoot:>9.1}% {bound:>9.1}%",
                rule.name, requests.offered, requests.admitted, requests.central,
            )?;
        }
        Ok(())
    }

    fn write_measures(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            measures,
            drift,
            chatter,
            ..
        } = self;
        let waits = measures.waits;
        match waits.count {
            0 => writeln!(f, "waits     none")?,
            _ => writeln!(
                f,
                "waits     {:.2}% of checks: p50 {:.1} ms, p99 {:.1} ms, max {:.1} ms",
                waits.share * 100.0,
                waits.p50_ms,
                waits.p99_ms,
                waits.max_ms,
            )?,
        }
        write!(
            f,
            "differ    {} refused that the central limiter admitted, {} the other way round",
            measures.refused_unlike_central, measures.admitted_unlike_central,
        )?;
        match measures.unanswered {
            0 => writeln!(f)?,
            lost => writeln!(f, "; {lost} lost with their node")?,
        }
        writeln!(
            f,
            "drift     views of {:?} were off by p50 {:.1}, p99 {:.1}, max {:.1} tokens",
            drift.key, drift.p50, drift.p99, drift.max
        )?;
        if drift.lag.count > 0 {
            let lag = drift.lag;
            writeln!(
                f,
                "          the stalest lagged by p50 {:.0} ms, p99 {:.0} ms, max {:.0} ms",
                lag.p50_ms, lag.p99_ms, lag.max_ms
            )?;
        }
        writeln!(
            f,
            "chatter   {:.3} messages and {:.1} bytes a request; {:.1} and {:.0} a node-second, membership apart",
            chatter.messages_per_request,
            chatter.bytes_per_request,
            chatter.messages_per_node_second,
            chatter.bytes_per_node_second,
        )?;
        if chatter.sent.cross_region.bytes > 0 {
            writeln!(
                f,
                "          {:.0} of those bytes a node-second go to another region",
                chatter.cross_region_bytes_per_node_second
            )?;
        }
        for (client, label) in measures.refused_most.iter().zip(["refused", "", ""]) {
            let requests = client.requests;
            writeln!(
                f,
                "{label:9} {:?} under {}: {} of {} (the central limiter refused {})",
                client.key,
                client.rule,
                requests.offered - requests.admitted,
                requests.offered,
                requests.offered - requests.central,
            )?;
        }
        Ok(())
    }

    fn write_bound(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for terms in self.bound.chunk_by(|a, b| a.policy == b.policy).take(SHOWN) {
            writeln!(
                f,
                "\nAbove its burst and refill, a key of {} may get, in tokens:",
                terms[0].policy
            )?;
            for (index, term) in terms.iter().take(SHOWN).enumerate() {
                write!(f, "{:>9.1} {}", term.tokens, term.cause)?;
                if index > 0 {
                    write!(
                        f,
                        " (in intervals that touch {:.1}s to {:.1}s)",
                        term.from, term.until
                    )?;
                }
                writeln!(f)?;
            }
            if let Some(rest) = terms.get(SHOWN..).filter(|rest| !rest.is_empty()) {
                let tokens: f64 = rest.iter().map(|term| term.tokens).sum();
                writeln!(
                    f,
                    "{tokens:>9.1} {} more terms, which --json lists",
                    rest.len()
                )?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let duration = Span(Duration::from_millis((self.duration * 1e3).round() as u64));
        writeln!(f, "{} nodes, {duration}, seed {}\n", self.nodes, self.seed)?;
        self.write_rules(f)?;
        writeln!(f)?;
        self.write_measures(f)?;
        self.write_bound(f)?;
        if self.within_bound {
            return write!(f, "\nThe bound held in every interval of every key.");
        }
        for rule in &self.measures.rules {
            if let Some(peak) = &rule.breach {
                write!(
                    f,
                    "\nTHE BOUND BROKE: {:?} under {} got {:.3} tokens too many from {:.6}s to {:.6}s.",
                    peak.key, rule.name, peak.excess, peak.from, peak.until,
                )?;
            }
        }
        Ok(())
    }
}
