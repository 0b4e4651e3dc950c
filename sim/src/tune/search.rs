//! Runs settings over seeds, and ranks them.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use driftgate_crdt::Settings;
use driftgate_crdt::text::{Percent, Span};
use rayon::prelude::*;

use super::{Goal, Setting, Trial};
use crate::{Scenario, ScenarioError, Simulation};

/// Drift windows to try, besides the scenario's own.
const DRIFT_WINDOWS_MS: [u64; 4] = [250, 500, 1000, 2000];
/// Shares of waiting checks that are this close are not worth a larger dial.
const WAITING_STEP: f64 = 0.005;

pub(super) struct Search<'a, P> {
    pub scenario: &'a Scenario,
    pub goal: &'a Goal,
    pub own_window: Duration,
    pub done: AtomicU64,
    pub progress: P,
}

impl<P: Fn(u64, u64) + Sync> Search<'_, P> {
    /// `seed` counts from the scenario's own.
    pub fn simulation(&self, setting: &Setting, seed: u64) -> Result<Simulation, ScenarioError> {
        let mut scenario = setting.apply(self.scenario, self.goal.policy.as_deref());
        scenario.seed = scenario.seed.wrapping_add(seed);
        Simulation::new(&scenario)
    }

    pub fn try_all(
        &self,
        settings: &[Setting],
        seeds: Range<u64>,
    ) -> Result<Vec<Trial>, ScenarioError> {
        let planned = self.done.load(Relaxed) + settings.len() as u64 * (seeds.end - seeds.start);
        (self.progress)(self.done.load(Relaxed), planned);
        let trial = |setting: &Setting| {
            let runs = seeds.clone().into_par_iter().map(|seed| {
                let trial = Trial::new(*setting, self.goal, &self.simulation(setting, seed)?.run());
                (self.progress)(self.done.fetch_add(1, Relaxed) + 1, planned);
                Ok(trial)
            });
            runs.try_reduce_with(|one, other| Ok(one.worst(other)))
                .expect("there is at least one seed")
        };
        settings.par_iter().map(trial).collect()
    }

    /// The best of many settings is often the luckiest, so it must pass fresh seeds too. Ranks
    /// the trials with the first one that does in front, and returns whether there is one.
    pub fn confirm_best(
        &self,
        trials: &mut [Trial],
        fresh: Range<u64>,
    ) -> Result<bool, ScenarioError> {
        self.rank(trials);
        while trials[0].meets_goal {
            trials[0] = trials[0].worst(self.try_all(&[trials[0].setting], fresh.clone())?[0]);
            if trials[0].meets_goal {
                return Ok(true);
            }
            self.rank(trials);
        }
        Ok(false)
    }

    pub fn rank(&self, trials: &mut [Trial]) {
        trials.sort_by(|one, other| by_merit(one, other, self.goal, self.own_window));
    }
}

pub(super) fn grid(scenario: &Scenario, dials: &[f64], waits: &[Duration]) -> Vec<Setting> {
    let own = scenario.cluster.resolve();
    let windows = DRIFT_WINDOWS_MS
        .map(Duration::from_millis)
        .into_iter()
        .chain([own.drift_window]);
    let mut settings = Vec::new();
    for drift_window in windows.filter(|&drift_window| {
        Settings {
            drift_window,
            ..own.clone()
        }
        .validate()
        .is_ok()
    }) {
        for (&dial, &wait) in dials
            .iter()
            .flat_map(|dial| waits.iter().map(move |wait| (dial, wait)))
        {
            let setting = Setting {
                overshoot: Percent::from_fraction(dial),
                drift_window: Span(drift_window),
                max_wait: Span(wait),
            };
            if !settings.contains(&setting) {
                settings.push(setting);
            }
        }
    }
    settings
}

fn by_merit(one: &Trial, other: &Trial, goal: &Goal, own_window: Duration) -> Ordering {
    let merit = |trial: &Trial| {
        let Setting {
            overshoot,
            drift_window,
            max_wait,
        } = trial.setting;
        let preferences = (
            (trial.waited / WAITING_STEP).round(),
            overshoot,
            drift_window.0.abs_diff(own_window),
            trial.shortfall,
        );
        // A longer `max_wait` that no check uses costs nothing, and is a margin on a worse day.
        (
            !trial.within_bound,
            trial.miss(goal),
            preferences,
            std::cmp::Reverse(max_wait),
        )
    };
    merit(one)
        .partial_cmp(&merit(other))
        .unwrap_or(Ordering::Equal)
}
