//! The result of `tune`, for the terminal.

use driftgate_crdt::PolicySpec;
use driftgate_sim::report::{milliseconds, percent};
use driftgate_sim::scenario::Scenario;
use driftgate_sim::tune::{Goal, Trial, Tuning};

use crate::table::Table;

const BAR_WIDTH: usize = 24;

pub fn render(scenario: &Scenario, tuning: &Tuning) -> String {
    let parts = [
        trade_off(tuning),
        bars(tuning).to_string(),
        verdict(tuning),
        settings(scenario, tuning),
    ];
    parts.join("\n\n")
}

/// The best trial for each dial, then the chosen one with each other drift window or wait.
fn trade_off(tuning: &Tuning) -> String {
    let best = tuning.best().setting;
    let mut shown = tuning.best_by(|setting| setting.overshoot);
    shown.extend(tuning.trials.iter().filter(|Trial { setting, .. }| {
        setting.overshoot == best.overshoot
            && (setting.drift_window == best.drift_window) != (setting.max_wait == best.max_wait)
    }));
    shown.sort_by_key(|Trial { setting, .. }| {
        (setting.overshoot, setting.drift_window, setting.max_wait)
    });
    let rows = shown.into_iter().map(|trial| {
        let mark = match (trial.setting == best, trial.meets_goal) {
            (true, true) => "chosen",
            (true, false) => "nearest",
            (false, true) => "meets",
            (false, false) => "",
        };
        [
            mark.to_owned(),
            trial.setting.overshoot.to_string(),
            trial.setting.drift_window.to_string(),
            trial.setting.max_wait.to_string(),
            trial.seeds.to_string(),
            percent(trial.overshoot),
            percent(trial.shortfall),
            percent(trial.waited),
            milliseconds(trial.wait_p99_ms),
            format!("{:.3}", trial.messages_per_request),
        ]
    });
    let header = [
        "",
        "dial",
        "drift_window",
        "max_wait",
        "seeds",
        "overshoot",
        "shortfall",
        "waiting",
        "p99 wait",
        "messages/request",
    ];
    format!(
        "{} settings tried; each figure is the worst of its seeds.\n\n{}",
        tuning.trials.len(),
        Table::of_figures(header, 1, rows)
    )
}

/// Waiting and shortfall against the dial, each to its own scale.
fn bars(tuning: &Tuning) -> Table {
    let trials = tuning.best_by(|setting| setting.overshoot);
    let bar = |trial: &Trial, figure: fn(&Trial) -> f64| {
        let most = trials
            .iter()
            .map(|trial| figure(trial))
            .fold(f64::MIN_POSITIVE, f64::max);
        let length = (figure(trial) / most * BAR_WIDTH as f64).ceil() as usize;
        format!(
            "│{:<BAR_WIDTH$} {:>6}",
            "█".repeat(length),
            percent(figure(trial))
        )
    };
    let rows = trials.iter().map(|trial| {
        [
            trial.setting.overshoot.to_string(),
            bar(trial, |trial| trial.waited),
            bar(trial, |trial| trial.shortfall),
        ]
    });
    Table::of_figures(["dial", " checks waiting", " shortfall"], 3, rows)
}

fn verdict(tuning: &Tuning) -> String {
    let Goal {
        overshoot,
        shortfall,
        wait,
        ..
    } = tuning.goal;
    let mut text = if tuning.best().meets_goal {
        format!(
            "This keeps overshoot within {overshoot}, shortfall within {shortfall} and waits within {wait}:"
        )
    } else {
        let excesses = tuning
            .best()
            .excesses(&tuning.goal)
            .map(|(name, figure, accepted)| {
                let shown = |figure: f64| {
                    if name == "wait" {
                        format!("{} ms", (figure * 1e3).round())
                    } else {
                        percent(figure)
                    }
                };
                format!("{name} {} (asked: {})", shown(figure), shown(accepted))
            });
        format!(
            "Nothing meets the request. The nearest has {}:",
            excesses.collect::<Vec<_>>().join(", ")
        )
    };
    if tuning
        .trials
        .iter()
        .all(|trial| trial.overshoot > overshoot.fraction() + 1e-9)
    {
        text.insert_str(0, "Even a dial of 0 overshoots: the faults add to the bound. `driftgate sim` lists their terms.\n");
    }
    if let Some(Trial { setting, .. }) = tuning.trials.iter().find(|trial| !trial.within_bound) {
        let broken = format!(
            "BOUND BROKEN with overshoot {}, drift_window {} and max_wait {}. Please report this scenario.\n",
            setting.overshoot, setting.drift_window, setting.max_wait
        );
        text.insert_str(0, &broken);
    }
    text
}

/// The tables to paste, into a node's file or into the scenario.
fn settings(scenario: &Scenario, tuning: &Tuning) -> String {
    let (setting, only) = (tuning.best().setting, tuning.goal.policy.as_deref());
    let mut text = format!("[cluster]\ndrift_window = \"{}\"", setting.drift_window);
    for spec in scenario
        .policies
        .iter()
        .filter(|spec| only.is_none_or(|name| name == spec.name))
    {
        let PolicySpec {
            name,
            limit,
            algorithm,
            burst,
            ..
        } = spec;
        // A name is printable ASCII, which Rust and TOML quote alike.
        text += &format!(
            "\n\n[[policy]]\nname = {name:?}\nlimit = \"{limit}\"\nalgorithm = \"{algorithm}\"\n"
        );
        text.extend(burst.map(|burst| format!("burst = {burst}\n")));
        text += &format!(
            "overshoot = \"{}\"\nmax_wait = \"{}\"",
            setting.overshoot, setting.max_wait
        );
    }
    text
}
