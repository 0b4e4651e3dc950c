//! `driftgate status`, and the same as a web page.

pub mod page;
mod summary;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Context;
use driftgate::Status;

use self::summary::Summary;
use crate::remote::{self, Remote};
use crate::{Outcome, output};

#[derive(clap::Args)]
pub struct Args {
    /// The same as --url
    #[arg(value_name = "URL", value_parser = remote::parse_url)]
    address: Option<reqwest::Url>,
    /// Print JSON; with --watch, one line for each reading
    #[arg(long)]
    json: bool,
    /// Read it again every second, until interrupted
    #[arg(short, long)]
    watch: bool,
    /// Exit 1 if the node is degraded or not ready
    #[arg(long, conflicts_with = "watch")]
    check: bool,
    #[command(flatten)]
    node: remote::Args,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(mut args: Args) -> anyhow::Result<Outcome> {
    args.node.url = args.address.or(args.node.url);
    let node = Remote::new(args.node)?;
    let status = read(&node).await?;
    if args.watch {
        watch(&node, status, args.json).await?;
        return Ok(Outcome::Fine);
    }
    if args.json {
        output::print(serde_json::to_string_pretty(&status)?)?;
    } else {
        output::print(Summary::of(&status))?;
    }
    let is_well = status.ready && status.degraded.is_empty();
    Ok(if is_well || !args.check {
        Outcome::Fine
    } else {
        Outcome::Failed
    })
}

async fn read(node: &Remote) -> anyhow::Result<Status> {
    let response = node.get("/v1/status").await?;
    response
        .json()
        .await
        .context("the answer is not a Driftgate node's status")
}

/// Goes on while the node restarts, and ends when nobody reads the output any more.
async fn watch(node: &Remote, first: Status, json: bool) -> anyhow::Result<()> {
    const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
    let clear = if io::stdout().is_terminal() && !json {
        CLEAR_SCREEN
    } else {
        ""
    };
    let mut reading = anyhow::Ok(first);
    loop {
        let frame = match (reading, json) {
            (Ok(status), true) => serde_json::to_string(&status)?,
            (Ok(status), false) => format!("{}\n", Summary::of(&status)),
            (Err(error), true) => serde_json::json!({ "error": format!("{error:#}") }).to_string(),
            (Err(error), false) => format!("{error:#}\n"),
        };
        if writeln!(io::stdout(), "{clear}{frame}").is_err() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        reading = read(node).await;
    }
}
