//! What is sent: each request's node, and its key and cost under each policy.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use driftgate_crdt::{Algorithm, Limit, Policies, Policy, PolicySpec, Quota};
use driftgate_sim::trace::{Columns, Trace};

/// More policies than this on every request is not what anyone means by default.
const MOST_POLICIES: usize = 16;
/// The shortest period or lease that a policy may have.
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

#[derive(clap::Args)]
#[command(next_help_heading = "Columns (found by their usual names if not given)")]
pub struct ColumnArgs {
    /// The column with each request's time
    #[arg(long, value_name = "COLUMN")]
    time: Option<String>,
    /// s, ms, us, ns, or a format such as "%d/%m/%Y %H:%M:%S"
    #[arg(long, value_name = "FORMAT")]
    time_format: Option<String>,
    /// The column with the key, or `none` for one key; for every policy or for one
    #[arg(long, value_name = "[POLICY=]COLUMN")]
    key: Vec<String>,
    /// Columns and numbers that add up to the cost, as in tokens=Prompt+Completion
    #[arg(long, value_name = "[POLICY=]SUM")]
    cost: Vec<String>,
    /// The column that names each request's node, or `none`
    #[arg(long, value_name = "COLUMN")]
    node: Option<String>,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Route {
    /// Each request to the next node in turn
    #[default]
    Spread,
    /// Each key to one node
    Sticky,
}

/// One policy's part of every request.
#[derive(Clone)]
pub struct Lane {
    pub policy: Policy,
    pub trace: Arc<Trace>,
    /// The trace's keys as they are sent.
    keys: Arc<[Box<str>]>,
}

#[derive(Clone, Copy)]
pub struct Charge<'a> {
    pub key: &'a str,
    pub cost: u64,
    /// `None` if the key is exempt.
    pub quota: Option<&'a Quota>,
}

#[derive(Clone)]
pub struct Workload {
    /// At least one.
    pub lanes: Vec<Lane>,
    pub nodes: usize,
    route: Route,
    /// The node for each value of the trace's node column.
    named_nodes: Vec<usize>,
    key_prefix: String,
}

impl Lane {
    pub fn charge(&self, index: usize) -> Charge<'_> {
        let request = self.trace.requests()[index];
        let key = &self.keys[request.key as usize];
        Charge {
            key,
            cost: request.cost,
            quota: self.policy.quota_for(key),
        }
    }
}

impl Workload {
    pub fn read(
        path: &Path,
        columns: &ColumnArgs,
        policies: &Policies,
        nodes: usize,
        route: Route,
    ) -> anyhow::Result<Self> {
        let choices = policies.iter().map(|policy| {
            Ok(Columns {
                time: columns.time.clone(),
                time_format: columns.time_format.clone(),
                key: option_for(policy, policies, &columns.key).context("--key")?,
                cost: option_for(policy, policies, &columns.cost).context("--cost")?,
                node: columns.node.clone(),
            })
        });
        let traces = Trace::read_together(path, &choices.collect::<anyhow::Result<Vec<_>>>()?)?;
        Ok(Self::new(policies, traces, nodes, route))
    }

    /// `traces` has one entry for each policy.
    pub fn new(policies: &Policies, traces: Vec<Trace>, nodes: usize, route: Route) -> Self {
        let names = traces[0].nodes();
        let mut sorted: Vec<_> = names.iter().collect();
        sorted.sort_unstable();
        let named_nodes = names
            .iter()
            .map(|name| sorted.partition_point(|other| *other < name) % nodes)
            .collect();
        let lanes = policies.iter().zip(traces).map(|(policy, trace)| Lane {
            policy: policy.clone(),
            keys: trace.keys().into(),
            trace: Arc::new(trace),
        });
        Self {
            lanes: lanes.collect(),
            nodes,
            route,
            named_nodes,
            key_prefix: String::new(),
        }
    }

    /// The trace, as far as times and nodes go.
    pub fn trace(&self) -> &Trace {
        &self.lanes[0].trace
    }

    pub fn specs(&self) -> Vec<PolicySpec> {
        self.lanes
            .iter()
            .map(|lane| PolicySpec::clone(lane.policy.spec()))
            .collect()
    }

    pub fn charges(&self, index: usize) -> impl Iterator<Item = Charge<'_>> {
        self.lanes.iter().map(move |lane| lane.charge(index))
    }

    pub fn node(&self, index: usize) -> usize {
        let request = self.trace().requests()[index];
        match (request.node, self.route) {
            (Some(name), _) => self.named_nodes[usize::from(name)],
            (None, Route::Spread) => index % self.nodes,
            (None, Route::Sticky) => request.key as usize % self.nodes,
        }
    }

    /// How the trace was read, for each policy that reads it differently.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = self.trace().notes();
        let summaries: Vec<_> = self
            .lanes
            .iter()
            .map(|lane| lane.trace.notes().swap_remove(0))
            .collect();
        if summaries.iter().any(|summary| *summary != summaries[0]) {
            let named = self
                .lanes
                .iter()
                .zip(summaries)
                .map(|(lane, summary)| format!("policy {}: {summary}", lane.policy.name()));
            notes.splice(..1, named);
        }
        notes
    }

    /// Gives every key a prefix that no client and no earlier run has, and returns it.
    pub fn use_copies_of_keys(&mut self) -> anyhow::Result<&str> {
        self.key_prefix = format!(
            "replay-{:x}:",
            SystemTime::UNIX_EPOCH.elapsed()?.as_micros()
        );
        for lane in &mut self.lanes {
            lane.keys = lane
                .keys
                .iter()
                .map(|key| format!("{}{key}", self.key_prefix).into())
                .collect();
        }
        Ok(&self.key_prefix)
    }

    /// A key that was sent, as the trace has it.
    pub fn original_key<'a>(&self, sent: &'a str) -> &'a str {
        sent.strip_prefix(&self.key_prefix).unwrap_or(sent)
    }

    /// The same requests under policies whose every period is `speed` times shorter.
    pub fn sped_up(&self, speed: f64) -> anyhow::Result<Self> {
        let mut specs = self.specs();
        for spec in &mut specs {
            let shorten = |limit: &mut Limit| {
                limit.period = limit.period.div_f64(speed);
                // A bucket can say the same with a larger count, which the burst must not follow.
                let bucket = spec.algorithm.is_bucket() && !limit.period.is_zero();
                let times = if bucket {
                    SHORTEST_PERIOD.as_nanos().div_ceil(limit.period.as_nanos()) as u32
                } else {
                    1
                };
                let burst = limit.count;
                *limit = Limit::new(burst.saturating_mul(times.into()), limit.period * times);
                (times > 1).then_some(burst)
            };
            let burst = shorten(&mut spec.limit);
            spec.burst = spec.burst.or(burst);
            for quota in spec.plans.values_mut().chain(spec.overrides.values_mut()) {
                let burst = quota.limit.as_mut().and_then(shorten);
                quota.burst = quota.burst.or(burst);
            }
        }
        let policies = Policies::new(specs)
            .with_context(|| format!("the policies cannot be scaled to --speed {speed}"))?;
        let mut faster = self.clone();
        for (lane, policy) in faster.lanes.iter_mut().zip(policies.iter()) {
            lane.policy = policy.clone();
        }
        Ok(faster)
    }
}

/// The policies to charge: those `named`, or all that a trace can exercise.
pub fn choose(all: &[PolicySpec], named: &[String], running: bool) -> anyhow::Result<Policies> {
    let names = || {
        all.iter()
            .take(MOST_POLICIES)
            .map(|spec| format!("`{}`", spec.name))
            .collect::<Vec<_>>()
            .join(", ")
    };
    ensure!(!all.is_empty(), "there is no [[policy]]");
    if let Some(unknown) = named
        .iter()
        .find(|&name| all.iter().all(|spec| spec.name != *name))
    {
        bail!("there is no policy `{unknown}`; there are {}", names());
    }
    let mut chosen = Vec::new();
    for spec in all
        .iter()
        .filter(|spec| named.is_empty() || named.contains(&spec.name))
    {
        let obstacle = if spec.algorithm == Algorithm::Concurrency {
            "a trace does not say how long its requests last"
        } else if spec.shadow && running {
            "running nodes refuse nothing under a shadow policy"
        } else {
            // What a shadow policy would refuse is the very thing to find out.
            chosen.push(PolicySpec {
                shadow: false,
                ..spec.clone()
            });
            continue;
        };
        ensure!(
            named.is_empty(),
            "policy `{}` cannot be replayed: {obstacle}",
            spec.name
        );
        crate::progress::note(format!("policy `{}` is left out: {obstacle}", spec.name));
    }
    ensure!(!chosen.is_empty(), "no policy can be replayed");
    ensure!(
        chosen.len() <= MOST_POLICIES,
        "choose at most {MOST_POLICIES} policies with --policy, from {}, …",
        names()
    );
    Ok(Policies::new(chosen)?)
}

/// Of values written `COLUMN` or `POLICY=COLUMN`, the one that applies to `policy`.
fn option_for(
    policy: &Policy,
    charged: &Policies,
    values: &[String],
) -> anyhow::Result<Option<String>> {
    let (mut own, mut common) = (None, None);
    for value in values {
        let (slot, column) = match value.rsplit_once('=') {
            None => (&mut common, value.as_str()),
            Some((name, column)) if name == policy.name() => (&mut own, column),
            Some((name, _)) if charged.get(name, None).is_some() => continue,
            Some((name, _)) => bail!("`{name}` is not one of the policies that are charged"),
        };
        if let Some(earlier) = slot.replace(column) {
            bail!(
                "both `{earlier}` and `{column}` are given; combine them as `{earlier}+{column}`, or write `POLICY={column}`"
            );
        }
    }
    Ok(own.or(common).map(String::from))
}
