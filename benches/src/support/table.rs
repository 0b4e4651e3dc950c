//! Markdown tables, printed a row at a time, and the score against the targets.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

static MET: AtomicUsize = AtomicUsize::new(0);
static MISSED: AtomicUsize = AtomicUsize::new(0);

const FIRST_WIDTH: usize = 40;

pub struct Table(Vec<usize>);

impl Table {
    /// Prints what the figures are, then the headings.
    pub fn new(caption: &str, headings: &[&str]) -> Self {
        let widths = headings
            .iter()
            .map(|heading| heading.chars().count().max(9));
        let table = Self([FIRST_WIDTH].into_iter().chain(widths.skip(1)).collect());
        println!("\n{caption}\n");
        table.row(headings[0], headings[1..].iter().map(ToString::to_string));
        let rules = table.0[1..].iter().map(|width| "-".repeat(width - 1) + ":");
        table.row(&"-".repeat(FIRST_WIDTH), rules);
        table
    }

    pub fn row(&self, name: &str, cells: impl IntoIterator<Item = String>) {
        let cells = cells.into_iter().chain(std::iter::repeat(String::new()));
        let padded = |(width, cell): (&usize, String)| format!(" {cell:>width$} |");
        let cells: String = self.0[1..].iter().zip(cells).map(padded).collect();
        println!("| {name:FIRST_WIDTH$} |{cells}");
    }
}

/// A figure that has a target.
pub fn judged(figure: String, met: bool) -> String {
    if met { &MET } else { &MISSED }.fetch_add(1, Relaxed);
    if met { figure } else { figure + " MISS" }
}

/// A ratio that must be at least `target`. It is rounded down, so a miss never reads as the target.
pub fn ratio(ratio: f64, target: f64) -> String {
    let shown = (ratio * 100.0).floor() / 100.0;
    judged(format!("{shown:.2}×"), ratio >= target)
}

/// Three digits and a unit.
pub fn nanos(nanos: f64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    let unit = units.into_iter().find(|(size, _)| nanos >= *size);
    let (size, unit) = unit.unwrap_or((1.0, "ns"));
    let value = nanos / size;
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$} {unit}")
}

pub fn time(duration: Duration) -> String {
    nanos(duration.as_nanos() as f64)
}

pub fn print_score() {
    let (met, missed) = (MET.load(Relaxed), MISSED.load(Relaxed));
    println!("\n{met} targets met, {missed} missed.");
}

pub fn percent(fraction: f64) -> String {
    let decimals = if fraction < 0.1 { 2 } else { 0 };
    format!("{:.decimals$}%", fraction * 100.0)
}
