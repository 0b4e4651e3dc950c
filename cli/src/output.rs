//! Results on stdout.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Context;

/// Prints `text` and a newline.
///
/// A reader that has gone away (`driftgate ... | head`) is not an error, so the command still
/// ends with the exit status that its result deserves.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    match writeln!(io::stdout().lock(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to stdout"),
    }
}
