//! Driftgate beside its peers: `cargo bench -p driftgate-benches -- [--quick] [SECTION]...`.
//!
//! Each section prints Markdown tables, and marks each target that it misses.

mod sections;
mod support;

use clap::Parser;

use crate::sections::{ROLES, SECTIONS};
use crate::support::{child, table};

/// What to run, and for how long.
#[derive(Parser)]
#[command(bin_name = "cargo bench -p driftgate-benches --")]
struct Options {
    /// The sections to run; all of them if none is named.
    #[arg(value_parser = SECTIONS.map(|section| section.name))]
    sections: Vec<String>,
    /// One short round of each case, and none of the largest inputs.
    #[arg(long)]
    quick: bool,
    /// Only the cases whose name contains this.
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// Passed by `cargo bench`, and not by `cargo test --all-targets`.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    fn wants(&self, case: &str) -> bool {
        case.contains(&self.only)
    }

    /// How often each measurement is taken. The median counts.
    fn rounds(&self) -> usize {
        self.pick(1, 3)
    }

    fn pick<T>(&self, quick: T, full: T) -> T {
        if self.quick { quick } else { full }
    }
}

fn main() {
    child::run_if_asked(&ROLES);
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    let options = Options::parse();
    println!("{}", support::host::describe());
    for section in SECTIONS {
        if options.sections.is_empty() || options.sections.iter().any(|name| name == section.name) {
            println!("\n## {}", section.title);
            (section.run)(&options);
        }
    }
    table::print_score();
}
