//! `driftgate completions`.

use clap::CommandFactory;

use crate::{Cli, Outcome, output};

#[derive(clap::Args)]
pub struct Args {
    /// The shell to complete for
    shell: clap_complete::Shell,
}

pub fn run(args: Args) -> anyhow::Result<Outcome> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "driftgate", &mut script);
    output::print(String::from_utf8(script)?.trim_end())?;
    Ok(Outcome::Fine)
}
