//! `driftgate tune`: finds the settings for the overshoot, shortfall and wait that are acceptable.

mod text;

use std::path::PathBuf;

use anyhow::Context;
use driftgate_crdt::text::{Percent, Span};
use driftgate_sim::Simulation;
use driftgate_sim::scenario::Scenario;
use driftgate_sim::tune::{Goal, tune};

use crate::progress::{self, note};
use crate::sim::spare_inputs;
use crate::{Outcome, output};

#[derive(clap::Args)]
pub struct Args {
    /// A scenario file, or the name of a ready scenario
    scenario: PathBuf,
    /// The overshoot that is acceptable, as a share of the burst
    #[arg(long, default_value = "10%", value_name = "PERCENT", value_parser = share)]
    overshoot: Percent,
    /// The acceptable share of what a central limiter would admit that is refused
    #[arg(long, default_value = "0.5%", value_name = "PERCENT", value_parser = share)]
    shortfall: Percent,
    /// The longest that a check may wait
    #[arg(
        long,
        default_value = "300ms",
        value_name = "DURATION",
        visible_alias = "max-wait"
    )]
    wait: Span,
    /// The acceptable share of checks that wait at all
    #[arg(long, default_value = "100%", value_name = "PERCENT", value_parser = share)]
    waiting: Percent,
    /// Tune only this policy [default: all alike]
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    /// How many seeds each setting must pass; the chosen one must pass four times as many
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..=1000))]
    seeds: u64,
    /// Also write the trade-off as a picture
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Print every trial as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<Outcome> {
    let scenario = Scenario::open(&args.scenario)?;
    if let Some(plot) = &args.plot {
        spare_inputs(plot, &args.scenario, &scenario)?;
    }
    Simulation::new(&scenario)?.notes().iter().for_each(note);
    let goal = Goal {
        overshoot: args.overshoot,
        shortfall: args.shortfall,
        wait: args.wait,
        waiting: args.waiting,
        policy: args.policy,
        seeds: args.seeds,
    };

    let bar = progress::counted(0, "runs");
    let tuning = tune(&scenario, &goal, |done, planned| {
        bar.set_length(planned);
        bar.set_position(done);
    });
    bar.finish_and_clear();
    let tuning = tuning?;

    if args.json {
        output::print(serde_json::to_string_pretty(&tuning)?)?;
    } else {
        output::print(text::render(&scenario, &tuning))?;
    }
    if let Some(path) = args.plot {
        std::fs::write(&path, tuning.picture())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let passed = tuning.best().meets_goal && tuning.trials.iter().all(|trial| trial.within_bound);
    Ok(if passed {
        Outcome::Fine
    } else {
        Outcome::Failed
    })
}

fn share(text: &str) -> Result<Percent, String> {
    let percent = text.parse::<Percent>().map_err(|error| error.to_string())?;
    if percent.fraction() < 0.0 {
        Err("it cannot be negative".to_owned())
    } else {
        Ok(percent)
    }
}
