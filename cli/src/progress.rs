//! What a command says on stderr while it works.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

/// Tells the user something that is not the result.
pub fn note(text: impl Display) {
    // A closed stderr must not cost the result, or the exit status.
    let _ = writeln!(io::stderr(), "{text}");
}

/// A bar that counts up to `length` of `unit`.
pub fn counted(length: u64, unit: &str) -> ProgressBar {
    bar(length, &format!("{{pos}}/{{len}} {unit}"))
}

/// A bar over a run of known length, whose position is in milliseconds.
pub fn timed(length: Duration) -> ProgressBar {
    bar(length.as_millis() as u64, "{percent:>3}%  {msg}")
}

fn bar(length: u64, state: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{bar:32}} {state}  {{eta}} left"));
    ProgressBar::new(length).with_style(style.expect("the template is valid"))
}
