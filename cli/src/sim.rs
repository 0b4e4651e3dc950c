//! `driftgate sim`: runs a scenario, the accuracy targets or the swarm.

mod report;
mod swarm;
mod targets;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use driftgate_sim::compare::compare;
use driftgate_sim::scenario::READY;
use driftgate_sim::{DecisionWriter, Scenario, Simulation, Summary};

use crate::progress::{self, note};
use crate::{Outcome, output};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).args(["scenario", "list", "targets", "swarm"]))]
pub struct Args {
    /// A scenario file, or the name of a ready scenario
    scenario: Option<PathBuf>,
    /// Use this seed instead of the scenario's; with --swarm, the first seed
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Write every decision to a CSV file
    #[arg(long, value_name = "FILE", conflicts_with_all = NOT_ONE_RUN)]
    decisions: Option<PathBuf>,
    /// Also send the same arrivals through models of the alternatives
    #[arg(long, conflicts_with_all = NOT_ONE_RUN)]
    compare: bool,
    /// Write charts of the run as one HTML page, or the first of them to a .svg file
    #[arg(long, value_name = "FILE.html", conflicts_with_all = NOT_ONE_RUN)]
    report: Option<PathBuf>,
    /// Print the scenario as TOML instead of running it
    #[arg(long, conflicts_with_all = ["json", "list"])]
    print: bool,
    /// List the ready scenarios
    #[arg(long)]
    list: bool,
    /// Run this many random scenarios, each with its faults and then a calm
    #[arg(long, value_name = "SEEDS", value_parser = clap::value_parser!(u64).range(1..))]
    swarm: Option<u64>,
    /// Measure the accuracy and cost targets; with a row and more words, only those cases
    #[arg(long, value_name = "WORD", num_args = 0..)]
    targets: Option<Vec<String>>,
    #[command(flatten)]
    fleet: targets::Args,
}

/// The options that do something other than run one scenario.
const NOT_ONE_RUN: [&str; 4] = ["list", "targets", "swarm", "print"];

pub fn run(args: Args) -> anyhow::Result<Outcome> {
    match (&args.scenario, &args.targets, args.swarm) {
        (Some(path), ..) => run_scenario(path, &args),
        (_, Some(words), _) => targets::run(words, &args),
        (.., Some(count)) => swarm::run(count, &args),
        _ => {
            for ready in READY {
                output::print(format_args!("{:16} {}", ready.name, ready.summary()))?;
            }
            Ok(Outcome::Fine)
        }
    }
}

fn run_scenario(path: &Path, args: &Args) -> anyhow::Result<Outcome> {
    let mut scenario = Scenario::open(path)?;
    scenario.seed = args.seed.unwrap_or(scenario.seed);
    if args.print {
        return print_scenario(&scenario);
    }
    let simulation = Simulation::new(&scenario)?;
    simulation.notes().iter().for_each(note);
    for file in args.decisions.iter().chain(&args.report) {
        spare_inputs(file, path, &scenario)?;
    }
    let summary = simulate(&simulation, args.decisions.as_deref())?;
    let comparison = if args.compare {
        compare(&scenario, &summary)?
    } else {
        Vec::new()
    };

    let results = report::Results {
        summary: &summary,
        comparison: &comparison,
    };
    if args.json {
        output::print(serde_json::to_string_pretty(&results)?)?;
    } else {
        output::print(&results)?;
    }
    if let Some(file) = &args.report {
        results.write_report(file, path, &simulation)?;
    }
    if summary.within_bound() {
        return Ok(Outcome::Fine);
    }
    let path = path.to_string_lossy();
    let path = shlex::try_quote(&path)?;
    let replay = format!(
        "Replay it with: driftgate sim {path} --seed {}",
        scenario.seed
    );
    if args.json {
        note(replay);
    } else {
        output::print(replay)?;
    }
    Ok(Outcome::Failed)
}

/// Refuses to write over the scenario or one of its traces.
pub fn spare_inputs(output: &Path, path: &Path, scenario: &Scenario) -> anyhow::Result<()> {
    let Ok(target) = output.canonicalize() else {
        return Ok(());
    };
    let traces = scenario
        .traffic
        .iter()
        .filter_map(|traffic| Some(path.parent()?.join(traffic.trace.as_ref()?)));
    let mut inputs = traces
        .chain([path.to_owned()])
        .filter_map(|input| input.canonicalize().ok());
    ensure!(
        !inputs.any(|input| input == target),
        "{} is an input of this run: write to another file",
        output.display()
    );
    Ok(())
}

fn simulate(simulation: &Simulation, decisions: Option<&Path>) -> anyhow::Result<Summary> {
    let context = || {
        format!(
            "cannot write {}",
            decisions.unwrap_or(Path::new("")).display()
        )
    };
    let create = |path| DecisionWriter::new(simulation, File::create(path)?);
    let mut writer = decisions.map(create).transpose().with_context(context)?;
    let mut written = Ok(());
    let bar = progress::counted(simulation.duration().as_secs(), "simulated seconds");
    let mut shown = 0;
    let summary = simulation.run_with(|decided| {
        if let (Some(writer), Ok(())) = (&mut writer, &written) {
            written = writer.write(decided);
        }
        if decided.decided.as_secs() > shown {
            shown = decided.decided.as_secs();
            bar.set_position(shown);
        }
    });
    bar.finish_and_clear();
    (written.and_then(|()| writer.map_or(Ok(()), DecisionWriter::finish))).with_context(context)?;
    Ok(summary)
}

fn print_scenario(scenario: &Scenario) -> anyhow::Result<Outcome> {
    output::print(scenario.to_toml()?.trim_end())?;
    Ok(Outcome::Fine)
}
