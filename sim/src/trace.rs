//! Reads recorded traffic: access logs, CSV, TSV and JSON Lines, gzipped or not.
//!
//! The format is recognised from the content, and columns by their usual names.
//!
//! ```
//! use driftgate_sim::trace::{Columns, Trace};
//!
//! let log = "time,key,cost\n2.5,bob,3\n1,alice,\n";
//! let trace = Trace::from_reader("requests.csv", log.as_bytes(), &Columns::default())?;
//!
//! let first = trace.requests()[0];
//! assert_eq!(&*trace.keys()[first.key as usize], "alice");
//! assert_eq!((first.time, first.cost), (1_000_000_000, 1));
//! # Ok::<(), driftgate_sim::trace::TraceError>(())
//! ```

mod access_log;
mod collect;
mod columns;
mod format;
mod json;
mod lines;
mod number;
mod row;
mod table;
mod time;

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;
use std::{fmt, slice};

pub use columns::Columns;

/// One request of a [`Trace`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// Nanoseconds from the start of the trace.
    pub time: u64,
    /// Tokens asked for.
    pub cost: u64,
    /// An index into [`Trace::keys`].
    pub key: u32,
    /// An index into [`Trace::nodes`], if the trace says where the request arrived.
    pub node: Option<u16>,
}

/// Recorded requests in time order. It holds at least one.
#[derive(Clone, Debug)]
pub struct Trace {
    requests: Vec<Request>,
    keys: Vec<Box<str>>,
    nodes: Vec<Box<str>>,
    epoch: Option<Duration>,
    name: String,
    reading: String,
    out_of_order: usize,
    unreadable: Unreadable,
}

/// The lines of a trace that were left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unreadable {
    /// How many there were.
    pub count: u64,
    /// The line number and cause of the first few.
    pub examples: Vec<(u64, String)>,
}

/// Why a trace could not be read.
#[derive(Debug, thiserror::Error)]
pub struct TraceError {
    name: String,
    fault: Fault,
}

/// A [`TraceError`] that does not yet know its file.
#[derive(Debug)]
struct Fault {
    line: Option<u64>,
    cause: String,
}

impl Trace {
    /// Reads the file at `path`.
    pub fn read(path: &Path, columns: &Columns) -> Result<Self, TraceError> {
        Ok(Self::read_together(path, slice::from_ref(columns))?.swap_remove(0))
    }

    /// Reads the file once and gives one trace for each choice of key and cost.
    ///
    /// Request `i` of every trace comes from the same line, so that several policies can be
    /// charged together. The time and node columns are those of the first choice.
    pub fn read_together(path: &Path, choices: &[Columns]) -> Result<Vec<Self>, TraceError> {
        let name = path.display().to_string();
        File::open(path)
            .map_err(Fault::new)
            .and_then(|file| collect::read(&name, file, choices))
            .map_err(|fault| TraceError { name, fault })
    }

    /// Reads a trace from anywhere. `name` stands for it in messages.
    pub fn from_reader(
        name: &str,
        reader: impl Read,
        columns: &Columns,
    ) -> Result<Self, TraceError> {
        match collect::read(name, reader, slice::from_ref(columns)) {
            Ok(mut traces) => Ok(traces.swap_remove(0)),
            Err(fault) => Err(TraceError {
                name: name.to_owned(),
                fault,
            }),
        }
    }

    /// The requests in time order. Those at one instant keep the file's order.
    pub fn requests(&self) -> &[Request] {
        &self.requests
    }

    /// The distinct keys. A trace without a key column has the one key `all`.
    pub fn keys(&self) -> &[Box<str>] {
        &self.keys
    }

    /// The distinct values of the node column.
    pub fn nodes(&self) -> &[Box<str>] {
        &self.nodes
    }

    /// The time of the last request.
    pub fn span(&self) -> Duration {
        Duration::from_nanos(self.requests.last().map_or(0, |request| request.time))
    }

    /// The Unix time of the first request, which is then at time 0, if the trace has dates.
    /// Plain seconds are kept as they were written.
    pub fn epoch(&self) -> Option<Duration> {
        self.epoch
    }

    /// The lines that were left out.
    pub fn unreadable(&self) -> &Unreadable {
        &self.unreadable
    }

    /// What the user should be told: how the file was read, and which lines were left out.
    pub fn notes(&self) -> Vec<String> {
        let Self { name, reading, .. } = self;
        let mut summary = format!(
            "{name}: {} from {} over {:#} ({reading})",
            counted(self.requests.len() as u64, "request"),
            counted(self.keys.len() as u64, "key"),
            jiff::SignedDuration::from_secs(self.span().as_secs_f64().ceil() as i64),
        );
        if self.out_of_order > 0 {
            summary += &format!("; sorted {} out of order", self.out_of_order);
        }
        let mut notes = vec![summary];
        let Unreadable { count, examples } = &self.unreadable;
        if *count > 0 {
            notes.push(format!(
                "{name}: left out {}",
                counted(*count, "unreadable line")
            ));
            notes.extend(
                examples
                    .iter()
                    .map(|(line, cause)| format!("{name}:{line}: {cause}")),
            );
        }
        notes
    }
}

impl Fault {
    fn new(cause: impl ToString) -> Self {
        Self {
            line: None,
            cause: cause.to_string(),
        }
    }

    fn at(line: u64, cause: impl ToString) -> Self {
        Self {
            line: Some(line),
            cause: cause.to_string(),
        }
    }
}

impl fmt::Display for TraceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Fault { line, cause } = &self.fault;
        match line {
            Some(line) => write!(f, "{}:{line}: {cause}", self.name),
            None => write!(f, "{}: {cause}", self.name),
        }
    }
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A value from the file as a message shows it: short, and with control characters escaped.
fn quoted(value: &[u8]) -> String {
    const SHOWN: usize = 48;
    let more = if value.len() > SHOWN { "…" } else { "" };
    let text = String::from_utf8_lossy(&value[..value.len().min(SHOWN)]);
    format!("`{}{more}`", text.escape_debug())
}
