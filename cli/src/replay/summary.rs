//! The result of a replay, as text and as JSON.

use std::fmt;
use std::time::Duration;

use driftgate_sim::check::{Client, Peak, Report, RuleReport, Tally};
use driftgate_sim::report::percent;
use indicatif::HumanCount;
use serde::Serialize;

use super::drive::Run;
use super::judge::{self, Drift};
use super::metrics::Chatter;
use super::workload::Workload;
use crate::table::{Table, printable};

#[derive(Serialize)]
pub struct Summary {
    within_bound: bool,
    nodes: usize,
    /// On running nodes, `waits` are whole round trips.
    running_nodes: bool,
    speed: f64,
    seconds: f64,
    /// The requests left unsent by an interruption.
    unsent: usize,
    unreadable_lines: u64,
    /// What a central limiter admits at the trace's own times, rather than at those of sending.
    central_as_written: u64,
    #[serde(flatten)]
    measures: Report,
    /// For each of `refused_most`, what a central limiter refuses at the trace's own times.
    refused_as_written: Vec<u64>,
    /// Checks waited for longer, in the trace's time, than their policy would let them.
    waits_outlast_policy: bool,
    drift: Option<Drift>,
    chatter: Option<Chatter>,
    first_failure: Option<String>,
}

impl Summary {
    /// `enforced` is `written` with the policies that the nodes had.
    pub fn new(
        written: &Workload,
        enforced: &Workload,
        running_nodes: bool,
        speed: f64,
        run: &Run,
        chatter: Option<Chatter>,
    ) -> Self {
        let mut measures = judge::judge(enforced, run, &[], |_| true);
        let (as_written, central) = judge::as_written(written, run.records.len());
        // The user knows policies, keys and times as the files have them.
        let refused_as_written = refused_as_written(written, &central, &measures.refused_most);
        for client in &mut measures.refused_most {
            client.key = written.original_key(&client.key).to_owned();
            let rule = measures
                .rules
                .iter()
                .position(|rule| rule.name == client.rule);
            client.rule = as_written.rules[rule.unwrap_or(0)].name.clone();
        }
        let trace_time = |seconds: f64| {
            let after = run
                .records
                .partition_point(|record| record.sent.as_secs_f64() <= seconds);
            Duration::from_nanos(written.trace().requests()[after.saturating_sub(1)].time)
                .as_secs_f64()
        };
        for (rule, written_rule) in measures.rules.iter_mut().zip(as_written.rules) {
            rule.name = written_rule.name;
            for peak in rule.worst.iter_mut().chain(&mut rule.breach) {
                peak.key = written.original_key(&peak.key).to_owned();
                (peak.from, peak.until) = (trace_time(peak.from), trace_time(peak.until));
            }
        }
        Self {
            within_bound: measures.within_bound(),
            nodes: written.nodes,
            running_nodes,
            speed,
            seconds: run.length().as_secs_f64(),
            unsent: written.trace().requests().len() - run.records.len(),
            unreadable_lines: written.trace().unreadable().count,
            central_as_written: as_written.requests.central,
            refused_as_written,
            waits_outlast_policy: !running_nodes
                && speed > 1.0
                && written.lanes.iter().any(|lane| {
                    measures.waits.p99_ms * speed
                        > lane.policy.spec().max_wait.0.as_secs_f64() * 1e3
                }),
            measures,
            drift: judge::drift(enforced, run),
            chatter,
            first_failure: run.first_failure.clone(),
        }
    }

    pub fn passed(&self) -> bool {
        self.within_bound && self.measures.unanswered == 0
    }

    fn policies(&self) -> Table {
        let rules = self.measures.rules.iter();
        let used = rules.filter(|rule| rule.requests.offered > 0);
        Table::of_figures(RuleReport::HEADINGS, 1, used.map(RuleReport::cells))
    }

    fn measures(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report {
            requests,
            waits,
            refused_unlike_central,
            admitted_unlike_central,
            ..
        } = &self.measures;
        writeln!(
            f,
            "requests  {} offered, {} admitted; a central limiter admits {} ({} at the trace's own times)",
            HumanCount(requests.offered),
            HumanCount(requests.admitted),
            HumanCount(requests.central),
            HumanCount(self.central_as_written),
        )?;
        writeln!(
            f,
            "differ    {refused_unlike_central} refused that it admits, {admitted_unlike_central} admitted that it refuses"
        )?;
        let times = format!(
            "p50 {:.1} ms, p99 {:.1} ms, max {:.1} ms",
            waits.p50_ms, waits.p99_ms, waits.max_ms
        );
        match (self.running_nodes, waits.count) {
            (true, _) => writeln!(f, "replies   {times}")?,
            (false, 0) => writeln!(f, "waits     none")?,
            (false, _) => writeln!(f, "waits     {} of checks; {times}", percent(waits.share))?,
        }
        if let Some(Drift { p50, p99, max }) = &self.drift {
            let policy = &self.measures.rules[0].name;
            writeln!(
                f,
                "drift     a node's view of {policy} was off by p50 {p50}, p99 {p99}, max {max} tokens"
            )?;
        }
        if let Some(chatter) = self.chatter {
            let (requests, node_seconds) = (
                requests.offered as f64,
                self.nodes as f64 * self.seconds.max(1e-3),
            );
            writeln!(
                f,
                "chatter   {:.2} messages and {:.0} bytes a request; {:.0} and {:.0} a node-second, membership {:.0} and {:.0}",
                chatter.messages as f64 / requests,
                chatter.bytes as f64 / requests,
                chatter.messages as f64 / node_seconds,
                chatter.bytes as f64 / node_seconds,
                chatter.membership_messages as f64 / node_seconds,
                chatter.membership_bytes as f64 / node_seconds,
            )?;
        }
        Ok(())
    }

    fn refused_most(&self) -> Table {
        let clients = self
            .measures
            .refused_most
            .iter()
            .zip(&self.refused_as_written);
        let rows = clients.map(|(client, &as_written)| {
            let Tally {
                offered,
                admitted,
                central,
            } = client.requests;
            let [offered, refused, central, as_written] =
                [offered, offered - admitted, offered - central, as_written]
                    .map(|count| HumanCount(count).to_string());
            [
                shown(&client.key),
                client.rule.clone(),
                offered,
                refused,
                central,
                as_written,
            ]
        });
        Table::of_figures(
            [
                "refused most",
                "policy",
                "requests",
                "refused",
                "by central",
                "at the trace's times",
            ],
            2,
            rows,
        )
    }
}

/// How many requests of each client's key are not `admitted`.
fn refused_as_written(workload: &Workload, admitted: &[bool], clients: &[Client]) -> Vec<u64> {
    let mut refused = vec![0; clients.len()];
    for index in (0..admitted.len()).filter(|&index| !admitted[index]) {
        for (client, refused) in clients.iter().zip(&mut refused) {
            let mut lanes = workload
                .lanes
                .iter()
                .filter(|lane| client.rule.starts_with(lane.policy.name()));
            *refused += u64::from(lanes.any(|lane| lane.charge(index).key == client.key));
        }
    }
    refused
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", self.policies())?;
        self.measures(f)?;
        if !self.measures.refused_most.is_empty() {
            writeln!(f, "\n{}", self.refused_most())?;
        }
        writeln!(f)?;
        if self.waits_outlast_policy {
            let seconds = self.measures.waits.p99_ms * self.speed / 1e3;
            writeln!(
                f,
                "At this speed the p99 wait spans {seconds:.1} s of the trace, so waiting checks met more refill\n\
                 than they would live. A lower --speed lessens that, and `driftgate sim` has none of it."
            )?;
        }
        if self.unsent > 0 {
            writeln!(
                f,
                "Interrupted: {} requests were not sent.",
                HumanCount(self.unsent as u64)
            )?;
        }
        if let Some(failure) = &self.first_failure {
            writeln!(
                f,
                "FAILED: {} requests got no decision. The first: {failure}",
                HumanCount(self.measures.unanswered)
            )?;
        }
        for rule in &self.measures.rules {
            if let Some(Peak {
                key,
                from,
                until,
                excess,
            }) = &rule.breach
            {
                let (name, key) = (&rule.name, shown(key));
                writeln!(
                    f,
                    "Under {name}, {key} got {excess:.2} tokens more than the bound from {from:.3} s to {until:.3} s of the trace."
                )?;
            }
        }
        let verdict = if self.within_bound {
            "Within the bound"
        } else {
            "BOUND BROKEN"
        };
        write!(
            f,
            "{verdict}: {} node(s), {:.1} s at {}× speed.",
            self.nodes, self.seconds, self.speed
        )
    }
}

/// A key from a log is a stranger's text, and must not steer the terminal.
fn shown(key: &str) -> String {
    const LONGEST: usize = 48;
    let start: String = key.chars().take(LONGEST).collect();
    format!(
        "{}{}",
        printable(&start),
        if start.len() < key.len() { "…" } else { "" }
    )
}
