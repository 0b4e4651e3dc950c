//! `driftgate sim --targets`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{bail, ensure};
use driftgate_crdt::Algorithm;
use driftgate_crdt::text::Span;
use driftgate_sim::targets::{Case, Options};
use driftgate_sim::trace::{Columns, Trace};
use rayon::prelude::*;

use super::print_scenario;
use crate::progress::{self, note};
use crate::{Outcome, output};

#[derive(clap::Args)]
#[command(next_help_heading = "With --targets")]
#[group(id = "fleet", multiple = true, conflicts_with_all = ["scenario", "list", "swarm"])]
pub struct Args {
    /// How many nodes the fleet has [default: 9]
    #[arg(long, value_name = "N")]
    nodes: Option<usize>,
    /// The one-way delay for each pair of regions [default: 40ms,75ms,110ms]
    #[arg(long, value_name = "DURATION", value_delimiter = ',', num_args = 0..)]
    delays: Option<Vec<Span>>,
    /// The algorithm of every policy [default: token-bucket]
    #[arg(long)]
    algorithm: Option<Algorithm>,
    /// A real trace for the `trace` row; may be repeated
    #[arg(long, value_name = "FILE")]
    trace: Vec<PathBuf>,
}

pub fn run(words: &[String], args: &super::Args) -> anyhow::Result<Outcome> {
    let all = options(args)?.cases()?;
    let mut rows: Vec<_> = all.iter().map(Case::row).collect();
    rows.dedup();
    // The name of one row is also a word in others: `hold` is a mode of `partition`.
    let row = words.first().filter(|word| rows.contains(&word.as_str()));
    let is_wanted = |case: &&Case| case.matches(words) && row.is_none_or(|row| row == case.row());
    let cases: Vec<_> = all.iter().filter(is_wanted).collect();
    if cases.is_empty() {
        bail!(
            "no case has the words {words:?}; the rows are {} (and trace, with --trace)",
            rows.join(", ")
        );
    }
    if args.print {
        ensure!(
            cases.len() == 1,
            "--print shows one scenario, and these words fit {} cases, such as `{}`",
            cases.len(),
            cases[0].name()
        );
        return print_scenario(cases[0].scenario());
    }
    if words.is_empty() && args.fleet.trace.is_empty() {
        note("the row of real traces is left out: name some with --trace");
    }

    let bar = progress::counted(cases.len() as u64, "cases");
    let measure = |case: &&Case| case.measure().inspect(|_| bar.inc(1));
    let findings: Result<Vec<_>, _> = cases.par_iter().with_max_len(1).map(measure).collect();
    bar.finish_and_clear();
    let findings = findings?;

    let missed = findings.iter().filter(|finding| !finding.met).count();
    if args.json {
        output::print(serde_json::to_string_pretty(&findings)?)?;
    } else {
        findings.iter().try_for_each(output::print)?;
        output::print(format_args!(
            "\n{} cases met their targets and {missed} missed.",
            findings.len() - missed
        ))?;
    }
    Ok(if missed == 0 {
        Outcome::Fine
    } else {
        Outcome::Failed
    })
}

fn options(args: &super::Args) -> anyhow::Result<Options> {
    let (usual, fleet) = (Options::default(), &args.fleet);
    let mut traces = Vec::new();
    for path in &fleet.trace {
        let trace = Trace::read(path, &Columns::default())?;
        trace.notes().iter().for_each(note);
        traces.push((path.display().to_string(), Arc::new(trace)));
    }
    Ok(Options {
        seed: args.seed.unwrap_or(usual.seed),
        nodes: fleet.nodes.unwrap_or(usual.nodes),
        delays: (fleet.delays.as_ref()).map_or(usual.delays, |delays| {
            delays.iter().map(|delay| delay.0).collect()
        }),
        algorithm: fleet.algorithm.unwrap_or(usual.algorithm),
        traces,
    })
}
