//! Searches for the overshoot, drift window and `max_wait` that give what an operator accepts.

mod plot;
mod search;

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use driftgate_crdt::text::{Percent, Span};
use driftgate_crdt::{Overshoot, PolicySpec};
use serde::Serialize;

use self::search::{Search, grid};
use crate::scenario::{Scenario, ScenarioError};
use crate::{Simulation, Summary};

/// Dials to try, as multiples of the accepted overshoot.
const DIALS: [f64; 5] = [0.0, 0.25, 0.5, 0.75, 1.0];
/// The chosen setting must pass this many times as many further seeds.
const CONFIRMATIONS: u64 = 3;
/// The longest `max_wait` that a policy takes.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// What the operator accepts. Every seed must keep to it.
#[derive(Clone, Debug, Serialize)]
pub struct Goal {
    /// The largest dial, and the largest overshoot measured, as a share of the burst.
    pub overshoot: Percent,
    /// The largest shortfall.
    pub shortfall: Percent,
    /// The longest `max_wait`.
    pub wait: Span,
    /// The largest share of checks that wait.
    pub waiting: Percent,
    /// The policy to tune. With `None`, all get the same settings.
    pub policy: Option<String>,
    /// How many seeds to run, counting up from the scenario's. The chosen setting gets four times
    /// as many.
    pub seeds: u64,
}

/// One point of the search.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Setting {
    /// The policies' `overshoot`.
    pub overshoot: Percent,
    /// The cluster's `drift_window`.
    pub drift_window: Span,
    /// The policies' `max_wait`.
    pub max_wait: Span,
}

/// The worst that any seed gave under one setting.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Trial {
    /// The setting.
    pub setting: Setting,
    /// How many seeds it was run with.
    pub seeds: u64,
    /// Whether it gives what the operator accepts.
    pub meets_goal: bool,
    /// Whether every run kept the documented bound.
    pub within_bound: bool,
    /// The overshoot, as a fraction of the burst.
    pub overshoot: f64,
    /// The shortfall, as a fraction of what one ideal limiter admits.
    pub shortfall: f64,
    /// The fraction of checks that waited.
    pub waited: f64,
    /// The 99th percentile of those waits, in milliseconds.
    pub wait_p99_ms: f64,
    /// The messages sent, divided by the requests.
    pub messages_per_request: f64,
}

/// The result of a search.
#[derive(Clone, Debug, Serialize)]
pub struct Tuning {
    /// What was asked for.
    pub goal: Goal,
    /// Every setting tried, best first. There is at least one.
    ///
    /// Of those that meet the goal, the best makes fewest checks wait; of near equals, it has the
    /// smallest dial, then the drift window nearest the scenario's. The rest follow by how far
    /// they miss.
    pub trials: Vec<Trial>,
}

impl Setting {
    /// The scenario with this setting, for one `policy` or for all.
    pub fn apply(&self, scenario: &Scenario, policy: Option<&str>) -> Scenario {
        let mut scenario = scenario.clone();
        scenario.cluster.drift_window = Some(self.drift_window);
        for spec in scenario
            .policies
            .iter_mut()
            .filter(|spec| is_tuned(spec, policy))
        {
            (spec.overshoot, spec.max_wait) = (Overshoot::Percent(self.overshoot), self.max_wait);
        }
        scenario
    }
}

/// Runs the search on all cores. `progress` is told the runs done and the runs planned.
///
/// Only if nothing within the goal meets it are a larger dial and a longer wait tried too.
pub fn tune(
    scenario: &Scenario,
    goal: &Goal,
    progress: impl Fn(u64, u64) + Sync,
) -> Result<Tuning, ScenarioError> {
    let own_window = Simulation::new(scenario)?.settings().drift_window;
    if !scenario
        .policies
        .iter()
        .any(|spec| is_tuned(spec, goal.policy.as_deref()))
    {
        let names: Vec<_> = scenario
            .policies
            .iter()
            .map(|spec| spec.name.as_str())
            .collect();
        let wanted = goal.policy.as_deref().unwrap_or_default();
        return Err(ScenarioError::new(format!(
            "there is no policy {wanted:?}; the scenario has {}",
            names.join(", ")
        )));
    }
    let search = Search {
        scenario,
        goal,
        own_window,
        done: AtomicU64::new(0),
        progress,
    };
    let seeds = 0..goal.seeds.max(1);

    let (dial, wait) = (goal.overshoot.fraction(), goal.wait.0.min(LONGEST_WAIT));
    let within = grid(scenario, &DIALS.map(|part| part * dial), &[wait / 2, wait]);
    let mut trials = search.try_all(&within, seeds.clone())?;
    if !search.confirm_best(&mut trials, seeds.end..seeds.end * (1 + CONFIRMATIONS))? {
        let larger = (2.0 * dial).max(0.1);
        let longer =
            [2 * wait, Duration::from_millis(300).max(4 * wait)].map(|wait| wait.min(LONGEST_WAIT));
        let mut beyond = grid(
            scenario,
            &[dial, larger, 2.5 * larger],
            &[wait, longer[0], longer[1]],
        );
        // A dial past what a policy takes is no answer.
        beyond.retain(|setting| !within.contains(setting) && search.simulation(setting, 0).is_ok());
        trials.extend(search.try_all(&beyond, seeds)?);
        search.rank(&mut trials);
    }
    Ok(Tuning {
        goal: goal.clone(),
        trials,
    })
}

impl Tuning {
    /// The best setting that meets the goal or, if none does, the nearest.
    pub fn best(&self) -> &Trial {
        &self.trials[0]
    }

    /// The best trial of each value of `part`, in order of that value.
    pub fn best_by<T: Ord>(&self, part: impl Fn(&Setting) -> T) -> Vec<&Trial> {
        let mut trials: Vec<_> = self.trials.iter().collect();
        trials.sort_by_key(|trial| part(&trial.setting));
        trials.dedup_by_key(|trial| part(&trial.setting));
        trials
    }
}

impl Trial {
    fn new(setting: Setting, goal: &Goal, summary: &Summary) -> Self {
        let measures = &summary.measures;
        let tuned = || {
            measures.rules.iter().filter(|rule| {
                let rest = goal
                    .policy
                    .as_ref()
                    .map_or(Some(""), |policy| rule.name.strip_prefix(policy));
                // An override's rule has its limit in brackets after the policy's name.
                rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(" ("))
            })
        };
        let mut trial = Self {
            setting,
            seeds: 1,
            meets_goal: false,
            within_bound: summary.within_bound(),
            overshoot: tuned().map(|rule| rule.overshoot).fold(0.0, f64::max),
            shortfall: tuned().map(|rule| rule.shortfall).fold(0.0, f64::max),
            waited: measures.waits.share,
            wait_p99_ms: measures.waits.p99_ms,
            messages_per_request: summary.chatter.messages_per_request,
        };
        trial.meets_goal = trial.within_bound && trial.miss(goal) == 0.0;
        trial
    }

    fn worst(self, other: Self) -> Self {
        Self {
            setting: self.setting,
            seeds: self.seeds + other.seeds,
            meets_goal: self.meets_goal && other.meets_goal,
            within_bound: self.within_bound && other.within_bound,
            overshoot: self.overshoot.max(other.overshoot),
            shortfall: self.shortfall.max(other.shortfall),
            waited: self.waited.max(other.waited),
            wait_p99_ms: self.wait_p99_ms.max(other.wait_p99_ms),
            messages_per_request: self.messages_per_request.max(other.messages_per_request),
        }
    }

    /// What it gives beyond the goal: a name, the figure, and the most that was accepted.
    /// The figures are fractions, except that `wait` is in seconds.
    pub fn excesses(&self, goal: &Goal) -> impl Iterator<Item = (&'static str, f64, f64)> + use<> {
        let figures = [
            (
                "overshoot",
                self.overshoot.max(self.setting.overshoot.fraction()),
                goal.overshoot.fraction(),
            ),
            ("shortfall", self.shortfall, goal.shortfall.fraction()),
            ("waiting", self.waited, goal.waiting.fraction()),
            (
                "wait",
                self.setting.max_wait.0.as_secs_f64(),
                goal.wait.0.as_secs_f64(),
            ),
        ];
        figures
            .into_iter()
            .filter(|(_, figure, accepted)| *figure > accepted + 1e-9)
    }

    /// The excesses relative to the goal. The floor keeps a goal of zero from outweighing the rest.
    fn miss(&self, goal: &Goal) -> f64 {
        self.excesses(goal)
            .map(|(_, figure, accepted)| (figure - accepted) / accepted.max(0.01))
            .sum()
    }
}

fn is_tuned(spec: &PolicySpec, policy: Option<&str>) -> bool {
    policy.is_none_or(|name| name == spec.name)
}
