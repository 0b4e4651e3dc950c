//! `driftgate sim --swarm`.

use anyhow::{Context, ensure};
use driftgate_sim::swarm;
use rayon::prelude::*;
use serde_json::json;

use super::{Args, print_scenario};
use crate::{Outcome, output, progress};

pub fn run(count: u64, args: &Args) -> anyhow::Result<Outcome> {
    let first = args.seed.unwrap_or(1);
    if args.print {
        ensure!(
            count == 1,
            "--print shows one scenario: use --swarm 1 with its --seed"
        );
        return print_scenario(&swarm::scenario(first));
    }
    let last = first
        .checked_add(count - 1)
        .context("the last seed would be too large")?;
    let bar = progress::counted(count, "seeds");
    let failures: Vec<_> = (first..=last)
        .into_par_iter()
        .filter_map(|seed| {
            let failure = swarm::run(seed).err();
            bar.inc(1);
            failure
        })
        .collect();
    bar.finish_and_clear();

    if args.json {
        output::print(format_args!(
            "{:#}",
            json!({ "first": first, "last": last, "failures": failures })
        ))?;
    } else {
        failures.iter().try_for_each(output::print)?;
        output::print(match failures.len() {
            0 => {
                format!("Seeds {first} to {last} kept the bound, converged and gave full service.")
            }
            failed => format!(
                "{failed} of {count} seeds failed. Add --print to a replay command to see its scenario."
            ),
        })?;
    }
    Ok(if failures.is_empty() {
        Outcome::Fine
    } else {
        Outcome::Failed
    })
}
