//! The `driftgate` command.
//!
//! Each subcommand is a module with a clap `Args` and a `run(Args) -> anyhow::Result<Outcome>`.
//! Results go to stdout through [`output`]; [`progress`] and logs go to stderr.

// `println!` panics on a closed pipe.
#![warn(clippy::print_stdout)]

mod check_config;
mod completions;
mod demo;
mod envoy;
mod keygen;
mod logging;
mod operator;
mod output;
mod probe;
mod progress;
mod remote;
mod replay;
mod serve;
mod setup;
mod sim;
mod status;
mod table;
mod token;
mod tune;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// One rate limit across a fleet, with no central store and a bounded overshoot.
#[derive(Parser)]
#[command(
    name = "driftgate",
    version,
    after_help = "Exit status: 0 fine, 1 a bound or check failed, 2 bad usage or input."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Start three real nodes on loopback, and show them hold one limit
    Demo,
    /// Send a recorded trace through a real cluster, and check its bound
    Replay(Box<replay::Args>),
    /// Simulate a fleet under traffic and faults, and check its bound
    Sim(sim::Args),
    /// Find the settings that give an acceptable overshoot, shortfall and wait
    Tune(tune::Args),
    /// Check an endpoint's rate-limit headers and Retry-After from outside
    Probe(Box<probe::Args>),
    /// Run a node until SIGTERM; it reloads on SIGHUP or when its files change
    Serve(serve::Args),
    /// Print a new cluster secret or token
    Keygen,
    /// Check a configuration and every file that it names
    CheckConfig(check_config::Args),
    /// Show a node's members, policies and health
    Status(status::Args),
    /// Show what a node knows of a key
    Inspect(operator::InspectArgs),
    /// Give a key its whole quota back, on every node
    Reset(operator::KeyArgs),
    /// Drop a dead member, on every node
    Forget(operator::ForgetArgs),
    /// Print a completion script for a shell
    Completions(completions::Args),
}

impl Command {
    fn run(self) -> anyhow::Result<Outcome> {
        match self {
            Self::Demo => demo::run(),
            Self::Replay(args) => replay::run(*args),
            Self::Sim(args) => sim::run(args),
            Self::Tune(args) => tune::run(args),
            Self::Probe(args) => probe::run(*args),
            Self::Serve(args) => serve::run(args),
            Self::Keygen => keygen::run(),
            Self::CheckConfig(args) => check_config::run(args),
            Self::Status(args) => status::run(args),
            Self::Inspect(args) => operator::inspect(args),
            Self::Reset(args) => operator::reset(args),
            Self::Forget(args) => operator::forget(args),
            Self::Completions(args) => completions::run(args),
        }
    }

    /// A daemon's log is its voice; any other command speaks through its result.
    fn default_log_filter(&self) -> &'static str {
        match self {
            Self::Serve(_) => "error,driftgate=info",
            _ => "error",
        }
    }
}

/// How a command that ran to its end went. Bad usage or input is an `Err` instead, and exits 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    /// Exit 0.
    Fine,
    /// A bound or check failed, and the command's output says which. Exit 1.
    Failed,
}

fn main() -> ExitCode {
    let Cli { command, logging } = Cli::parse();
    let outcome = logging
        .init(command.default_log_filter())
        .and_then(|()| command.run());
    match outcome {
        Ok(Outcome::Fine) => ExitCode::SUCCESS,
        Ok(Outcome::Failed) => ExitCode::from(1),
        Err(error) => {
            progress::note(format_args!("error: {error:#}"));
            ExitCode::from(2)
        }
    }
}
