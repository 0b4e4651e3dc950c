//! `driftgate inspect`, `reset` and `forget`.

use std::io;
use std::time::Duration;

use anyhow::Context;
use driftgate::KeyStatus;
use serde_json::{Value, json};

use crate::remote::{self, Remote};
use crate::table::Table;
use crate::{Outcome, output};

#[derive(clap::Args)]
pub struct KeyArgs {
    /// The policy's name
    policy: String,
    /// The key, or `-` to read it from stdin and keep it out of the shell's history
    key: String,
    #[command(flatten)]
    node: remote::Args,
}

#[derive(clap::Args)]
pub struct InspectArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    key: KeyArgs,
}

#[derive(clap::Args)]
pub struct ForgetArgs {
    /// The member's name, as `driftgate status` shows it
    member: String,
    #[command(flatten)]
    node: remote::Args,
}

impl KeyArgs {
    fn body(&self) -> anyhow::Result<Value> {
        let key = match self.key.as_str() {
            "-" => io::stdin().lines().next().context("stdin holds no key")??,
            key => key.to_owned(),
        };
        Ok(json!({ "policy": self.policy, "key": key }))
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn inspect(args: InspectArgs) -> anyhow::Result<Outcome> {
    let body = args.key.body()?;
    let response = Remote::new(args.key.node)?.operate("inspect", body).await?;
    let status: KeyStatus = response.json().await?;
    if args.json {
        output::print(serde_json::to_string_pretty(&status)?)?;
    } else if status.exempt {
        output::print("The key is exempt from this policy.")?;
    } else {
        output::print(table(&status))?;
    }
    Ok(Outcome::Fine)
}

fn table(status: &KeyStatus) -> Table {
    let rows = status.quotas.iter().map(|quota| {
        let whole_in = Duration::from_secs(quota.reset_ms.div_ceil(1000));
        let tokens = &quota.tokens;
        [
            quota.plan.clone().unwrap_or_else(|| "-".to_owned()),
            quota.limit.clone(),
            quota.remaining.to_string(),
            humantime::format_duration(whole_in).to_string(),
            format!("{:.1}", tokens.share),
            format!("{:.1}", tokens.on_hand),
            format!("{:.1}", tokens.borrowed),
            format!("{:.1}", tokens.lent),
            tokens.refusals.to_string(),
        ]
    });
    let headings = [
        "Plan",
        "Limit",
        "Remaining",
        "Whole in",
        "Share",
        "On hand",
        "Borrowed",
        "Lent",
        "Refused here",
    ];
    Table::new("The key, as this node sees it", headings, rows)
}

#[tokio::main(flavor = "current_thread")]
pub async fn reset(args: KeyArgs) -> anyhow::Result<Outcome> {
    let body = args.body()?;
    Remote::new(args.node)?.operate("reset", body).await?;
    output::print(format_args!(
        "The key has its whole quota of {:?} again.",
        args.policy
    ))?;
    Ok(Outcome::Fine)
}

#[tokio::main(flavor = "current_thread")]
pub async fn forget(args: ForgetArgs) -> anyhow::Result<Outcome> {
    let body = json!({ "member": args.member });
    Remote::new(args.node)?.operate("forget", body).await?;
    output::print(format_args!(
        "{} is forgotten, and its shares go to the other members.",
        args.member
    ))?;
    Ok(Outcome::Fine)
}
