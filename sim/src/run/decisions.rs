//! The `--decisions` file.

use std::borrow::Cow;
use std::io::{self, Write};
use std::time::Duration;

use super::Decided;
use crate::Simulation;

/// Writes decisions as CSV: one row for each request, or for each of its limits if it has several.
pub struct DecisionWriter<'a, W: Write> {
    simulation: &'a Simulation,
    csv: csv::Writer<W>,
}

impl<'a, W: Write> DecisionWriter<'a, W> {
    /// Writes the header.
    pub fn new(simulation: &'a Simulation, to: W) -> io::Result<Self> {
        let mut csv = csv::WriterBuilder::new()
            .buffer_capacity(1 << 16)
            .from_writer(to);
        csv.write_record([
            "time", "decided", "node", "policy", "key", "cost", "allowed",
        ])?;
        Ok(Self { simulation, csv })
    }

    /// Writes one decision.
    pub fn write(&mut self, decision: &Decided<'_>) -> io::Result<()> {
        let (mut time, mut decided) = ([0; 30], [0; 30]);
        let (time, decided) = (
            seconds(decision.arrival.time, &mut time),
            seconds(decision.decided, &mut decided),
        );
        for (policy, key, cost) in self.simulation.charges(decision.arrival) {
            self.csv.write_record([
                time,
                decided,
                as_text(&self.simulation.nodes()[decision.node].name).as_bytes(),
                as_text(self.simulation.policies()[policy].name()).as_bytes(),
                as_text(key).as_bytes(),
                itoa::Buffer::new().format(cost).as_bytes(),
                if decision.allowed { b"1" } else { b"0" },
            ])?;
        }
        Ok(())
    }

    /// Writes out what is buffered.
    pub fn finish(mut self) -> io::Result<()> {
        self.csv.flush()
    }
}

/// Seconds to nine places, which is exact.
fn seconds(time: Duration, buffer: &mut [u8; 30]) -> &[u8] {
    let mut digits = itoa::Buffer::new();
    let whole = digits.format(time.as_secs()).as_bytes();
    let point = whole.len();
    buffer[..point].copy_from_slice(whole);
    // The leading 1 pads the fraction with zeros, and makes way for the point.
    buffer[point..point + 10].copy_from_slice(
        digits
            .format(1_000_000_000 + time.subsec_nanos())
            .as_bytes(),
    );
    buffer[point] = b'.';
    &buffer[..point + 10]
}

/// Puts an apostrophe before what a spreadsheet would run as a formula, and before an
/// apostrophe, so that different keys stay different.
fn as_text(text: &str) -> Cow<'_, str> {
    let is_formula = match text.as_bytes() {
        [b'=' | b'@' | b'\t' | b'\r' | b'\'', ..] => true,
        [b'+' | b'-', rest @ ..] => !rest.iter().all(u8::is_ascii_digit),
        _ => false,
    };
    if is_formula {
        format!("'{text}").into()
    } else {
        text.into()
    }
}
