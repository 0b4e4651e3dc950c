//! `driftgate replay`: sends a trace through a real cluster and judges its decisions.

pub mod drive;
pub mod judge;
pub mod loopback;
mod metrics;
mod pace;
mod remote;
mod summary;
pub mod workload;

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use driftgate::Config;
use indicatif::HumanDuration;
use tokio::runtime::Runtime;

use self::drive::{Fleet, Run};
use self::loopback::Loopback;
use self::metrics::Chatter;
use self::pace::Pace;
use self::remote::Remote;
use self::summary::Summary;
use self::workload::{Route, Workload};
use crate::progress::{self, note};
use crate::token::Token;
use crate::{Outcome, output};

#[derive(clap::Args)]
pub struct Args {
    /// An access log, CSV, TSV or JSON Lines, gzipped or not
    trace: PathBuf,
    /// The node configuration whose policies are enforced
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
    /// Charge only this policy; repeat for several, all or none [default: every policy]
    #[arg(long, value_name = "NAME")]
    policy: Vec<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    columns: workload::ColumnArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster and pace")]
struct ClusterArgs {
    /// How many nodes to start on loopback
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=64))]
    nodes: u16,
    /// Send to a running node instead; repeat for each node
    #[arg(long, value_delimiter = ',', conflicts_with = "nodes")]
    url: Vec<String>,
    /// Spend the quota of the trace's own keys on running nodes, instead of that of copies
    #[arg(long, requires = "url")]
    real_keys: bool,
    /// Where requests go if the trace names no node
    #[arg(long, value_enum, default_value_t)]
    route: Route,
    /// Run this many times faster, with the policies of loopback nodes scaled to match
    /// [default: enough to finish in about a minute; 1 for running nodes]
    #[arg(long, value_name = "N", value_parser = pace::parse_speed)]
    speed: Option<f64>,
    /// Wait through the gaps in which every bucket is full, instead of skipping them
    #[arg(long)]
    keep_gaps: bool,
}

pub fn run(args: Args) -> anyhow::Result<Outcome> {
    let config = Config::load(&args.config)?;
    let ClusterArgs {
        url: urls,
        route,
        speed,
        keep_gaps,
        ..
    } = &args.cluster;
    let running = !urls.is_empty();
    let nodes = if running {
        urls.len()
    } else {
        args.cluster.nodes.into()
    };

    let policies = workload::choose(&config.policies, &args.policy, running)
        .with_context(|| args.config.display().to_string())?;
    let mut written = Workload::read(&args.trace, &args.columns, &policies, nodes, *route)?;
    written.notes().iter().for_each(note);
    if running && !args.cluster.real_keys {
        note(format!(
            "keys are sent as `{}KEY`, so no real client's quota is spent",
            written.use_copies_of_keys()?
        ));
    }
    // The buckets of running nodes do not speed up, so a shortened gap would no longer fill them.
    let keep_gaps = *keep_gaps || running && speed.is_some_and(|speed| speed > 1.0);
    let pace = Pace::plan(&written, keep_gaps, speed.or(running.then_some(1.0)));
    let enforced = if running {
        written.clone()
    } else {
        written.sped_up(pace.speed)?
    };
    let target = if running { "running" } else { "loopback" };
    note(format!(
        "replaying through {nodes} {target} node(s) at {pace}: about {}",
        HumanDuration(pace.length())
    ));
    if running && pace.speed != 1.0 {
        note(
            "running nodes keep their policies, so this tests a heavier or lighter load than the trace's",
        );
    }

    let runtime = Runtime::new()?;
    let (run, chatter) = if running {
        let token = Token::load(
            config
                .serve
                .check_token_file
                .as_deref()
                .filter(|file| file.exists()),
            "DRIFTGATE_CHECK_TOKEN",
        )?;
        let fleet = runtime.block_on(Remote::connect(urls, token, &enforced))?;
        send(&runtime, &fleet, &enforced, &pace)
    } else {
        let fleet = runtime.block_on(Loopback::start(
            nodes,
            &enforced,
            config.cluster.as_ref(),
            pace.speed,
        ))?;
        let sent = send(&runtime, &fleet, &enforced, &pace);
        runtime.block_on(fleet.shutdown());
        sent
    };
    ensure!(
        !run.records.is_empty(),
        "interrupted before the first request"
    );
    let summary = Summary::new(&written, &enforced, running, pace.speed, &run, chatter);

    if args.json {
        output::print(serde_json::to_string_pretty(&summary)?)?;
    } else {
        output::print(&summary)?;
    }
    Ok(if summary.passed() {
        Outcome::Fine
    } else {
        Outcome::Failed
    })
}

/// Sends the workload until it ends or the user interrupts.
fn send(
    runtime: &Runtime,
    fleet: &impl Fleet,
    enforced: &Workload,
    pace: &Pace,
) -> (Run, Option<Chatter>) {
    let chatter = || {
        runtime
            .block_on(fleet.metrics())
            .map(|texts| Chatter::sent(&texts))
    };
    let before = chatter();
    let interrupt = runtime.spawn(tokio::signal::ctrl_c());
    let bar = progress::timed(pace.length());
    let run = drive::drive(runtime.handle(), fleet, enforced, &pace.times, |progress| {
        bar.set_position(progress.position.as_millis() as u64);
        bar.set_message(format!("{}/{} requests", progress.sent, pace.times.len()));
        if interrupt.is_finished() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    });
    bar.finish_and_clear();
    let chatter = chatter()
        .zip(before)
        .map(|(after, before)| after.since(&before));
    (run, chatter)
}
