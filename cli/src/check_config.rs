//! `driftgate check-config`.

use std::path::PathBuf;

use driftgate_crdt::Policies;

use crate::setup::{ConfigFile, Setup};
use crate::table::Table;
use crate::{Outcome, output};

#[derive(clap::Args)]
pub struct Args {
    /// The same as --config
    file: Option<PathBuf>,
    #[command(flatten)]
    config: ConfigFile,
}

pub fn run(args: Args) -> anyhow::Result<Outcome> {
    let path = args.file.unwrap_or(args.config.config);
    let setup = Setup::load(&path)?;
    let config = &setup.config;

    let role = match &config.cluster {
        Some(cluster) => format!("a cluster node on {}", cluster.listen),
        None => "a lone node".to_owned(),
    };
    output::print(format_args!("{} is valid: {role}\n", path.display()))?;

    let policies = Policies::new(config.policies.clone())?;
    let rows = policies.with_plans().iter().map(|policy| {
        let (name, quota) = (policy.name(), policy.quota());
        let name = policy
            .plan()
            .map_or(name.to_owned(), |plan| format!("{name} (plan {plan})"));
        let shadow = if policy.spec().shadow { ", shadow" } else { "" };
        let overshoot = if config.cluster.is_some() {
            quota.overshoot()
        } else {
            0.0
        };
        [
            name,
            quota.limit().to_string(),
            format!("{}{shadow}", quota.algorithm()),
            quota.burst().to_string(),
            overshoot.to_string(),
        ]
    });
    output::print(Table::new(
        "Policies",
        ["Policy", "Limit", "Algorithm", "Burst", "Overshoot"],
        rows,
    ))?;
    for warning in &setup.warnings {
        output::print(format_args!("\nwarning: {warning}"))?;
    }
    Ok(Outcome::Fine)
}
