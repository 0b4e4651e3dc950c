//! Logs on stderr, as text or JSON.

use std::io::{self, IsTerminal};

use anyhow::anyhow;
use tracing_subscriber::EnvFilter;

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
#[group(id = "logging")]
pub struct Args {
    /// What to log: a level such as `debug`, or a filter such as `warn,driftgate=debug`
    #[arg(long, global = true, env = "DRIFTGATE_LOG", value_name = "FILTER")]
    log: Option<String>,
    /// How to write log lines
    #[arg(
        long,
        global = true,
        env = "DRIFTGATE_LOG_FORMAT",
        value_name = "FORMAT",
        ignore_case = true,
        default_value = "text"
    )]
    log_format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Args {
    /// Installs the process's log subscriber.
    pub fn init(&self, default_filter: &str) -> anyhow::Result<()> {
        let filter = self.log.as_deref().unwrap_or(default_filter);
        let filter = EnvFilter::try_new(filter)
            .map_err(|error| anyhow!("the log filter `{filter}` is not valid: {error}"))?;
        let logs = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(io::stderr)
            // Reporting a closed stderr on stderr would panic.
            .log_internal_errors(false);
        match self.log_format {
            Format::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
            Format::Json => logs.json().flatten_event(true).init(),
        }
        Ok(())
    }
}
