//! A scenario that has been checked, and can be run.

use std::time::Duration;

use driftgate_crdt::{Policies, Policy, Settings};

use crate::bound::Bound;
use crate::check::{Checker, PolicyRules, nanos};
use crate::faults::{FaultSpan, Faults};
use crate::fleet::{Fleet, Node};
use crate::scenario::{Place, Scenario, ScenarioError};
use crate::traffic::{Arrival, Merged, Stream};

/// The Unix time of time 0, unless a trace has dates. Minutes, hours, days and weeks all begin
/// at it, so fixed windows line up with the scenario's own times.
const EPOCH: Duration = Duration::from_secs(21_000 * 86_400);

const MAX_DURATION: Duration = Duration::from_secs(400 * 86_400);

/// A scenario that makes sense.
#[derive(Clone, Debug)]
pub struct Simulation {
    pub(crate) seed: u64,
    pub(crate) settings: Settings,
    pub(crate) fleet: Fleet,
    pub(crate) faults: Faults,
    pub(crate) streams: Vec<Stream>,
    pub(crate) policy_set: Policies,
    policies: Vec<Policy>,
    duration: Duration,
    epoch: Duration,
    notes: Vec<String>,
}

impl Simulation {
    /// Checks a scenario.
    pub fn new(scenario: &Scenario) -> Result<Self, ScenarioError> {
        let mut notes = Vec::new();
        let settings = scenario.cluster.resolve();
        (settings.validate())
            .map_err(|error| Place::top("cluster").key(error.field).error(error.reason))?;
        let fleet = Fleet::new(scenario, &mut notes)?;

        Place::top("policy").require(
            !scenario.policies.is_empty(),
            "a scenario needs a [[policy]], with a `name` and a `limit`",
        )?;
        let policy_set = Policies::new(scenario.policies.clone()).map_err(|error| {
            Place::nth("policy", error.index)
                .key(error.field)
                .error(error.reason)
        })?;
        let policies: Vec<_> = policy_set.iter().cloned().collect();

        let traces = || {
            (scenario.traffic.iter())
                .filter_map(|traffic| Some((traffic.at.0, traffic.loaded.as_ref()?)))
        };
        let place = Place::top("duration");
        let duration = (scenario.duration.map(|span| span.0))
            .or_else(|| traces().map(|(at, trace)| at + trace.span()).max())
            .ok_or_else(|| {
                place.error("is needed unless there is a trace, as in duration = \"60s\"")
            })?;
        place.require(
            duration <= MAX_DURATION,
            "a scenario lasts at most 400 days",
        )?;
        let epoch = traces().find_map(|(at, trace)| trace.epoch()?.checked_sub(at));

        let mut streams = Vec::new();
        for (index, traffic) in scenario.traffic.iter().enumerate() {
            let place = Place::nth("traffic", index);
            let stream = Stream::new(traffic, place, &fleet, &policies, nanos(duration))?;
            if let Some(trace) = &traffic.loaded {
                notes.extend(trace.notes());
                let length = stream.during.until - stream.during.from;
                let all = trace.requests().len();
                let late = all
                    - trace
                        .requests()
                        .partition_point(|request| request.time < length);
                if late > 0 {
                    notes.push(format!(
                        "{place}: {late} of {all} requests come after its end and are left out"
                    ));
                }
            }
            streams.push(stream);
        }
        if streams.is_empty() {
            notes.push("there is no [[traffic]], so the cluster only idles".to_owned());
        }
        let faults = Faults::new(&scenario.faults, &fleet)?;
        let late = faults
            .spans
            .iter()
            .filter(|span| span.at > duration.as_secs_f64());
        notes.extend(late.map(|span| format!("\"{}\" comes after the scenario's end", span.label)));

        Ok(Self {
            seed: scenario.seed,
            epoch: epoch.unwrap_or(EPOCH),
            settings,
            fleet,
            faults,
            streams,
            policy_set,
            policies,
            duration,
            notes,
        })
    }

    /// The fleet.
    pub fn nodes(&self) -> &[Node] {
        &self.fleet.nodes
    }

    /// The one-way delay between two nodes, without jitter or faults.
    pub fn delay(&self, from: usize, to: usize) -> Duration {
        Duration::from_nanos(if from == to {
            0
        } else {
            self.fleet.path(from, to).delay
        })
    }

    /// The settings of the protocol.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The policies, in the scenario's order.
    pub fn policies(&self) -> &[Policy] {
        &self.policies
    }

    /// The faults, in the scenario's order.
    pub fn faults(&self) -> &[FaultSpan] {
        &self.faults.spans
    }

    /// How long traffic arrives.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// The Unix time of time 0.
    pub fn epoch(&self) -> Duration {
        self.epoch
    }

    /// What the user should know about how the scenario was read.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Every request's first attempt, in order.
    pub fn arrivals(&self) -> impl Iterator<Item = Arrival> {
        Merged::new(&self.streams, self.seed)
    }

    /// About how many there are.
    pub fn expected_requests(&self) -> u64 {
        self.streams
            .iter()
            .map(Stream::expected_requests)
            .sum::<f64>() as u64
    }

    /// What a request is charged: the index of each policy, the key and the cost.
    pub fn charges<'a>(
        &'a self,
        arrival: &'a Arrival,
    ) -> impl Iterator<Item = (usize, &'a str, u64)> {
        let stream = &self.streams[arrival.traffic];
        let also = stream.also.iter().map(|(policy, key, cost)| {
            (
                *policy,
                key.as_deref().unwrap_or(&arrival.key),
                cost.unwrap_or(arrival.cost),
            )
        });
        std::iter::once((stream.policy, arrival.key.as_str(), arrival.cost)).chain(also)
    }

    /// How long a request holds a concurrency permit.
    pub fn hold(&self, arrival: &Arrival) -> Duration {
        self.streams[arrival.traffic].hold
    }

    /// A checker of the bound that this scenario's policies and faults give, with each policy's
    /// rules.
    pub fn checker(&self) -> (Checker, Vec<PolicyRules>) {
        let mut checker = Checker::new(self.epoch);
        let bound = Bound::new(self);
        let rules = (self.policies.iter())
            .map(|policy| {
                PolicyRules::new(&mut checker, policy, |quota, rule| {
                    bound.add_terms(quota, rule)
                })
            })
            .collect();
        (checker, rules)
    }
}
