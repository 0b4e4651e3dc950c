//! Gathers a file's rows into traces.

use std::io::Read;
use std::time::Duration;

use indexmap::IndexSet;

use super::columns::{self, Columns, Cost};
use super::format::{self, Format};
use super::lines::Lines;
use super::row::Row;
use super::time::Times;
use super::{Fault, Request, Trace, Unreadable, access_log, json, number, quoted, table};

/// How many unreadable lines are reported one by one.
const EXAMPLES: usize = 5;
/// Reading stops early once this many lines, and most of them, are unreadable.
const HOPELESS: u64 = 100_000;
const MAX_KEY_BYTES: usize = 4096;

type Names = IndexSet<Box<str>, foldhash::fast::RandomState>;

pub(super) fn read(
    name: &str,
    reader: impl Read,
    choices: &[Columns],
) -> Result<Vec<Trace>, Fault> {
    let Some(options) = choices.first() else {
        return Ok(Vec::new());
    };
    let mut lines = Lines::new(reader)?;
    let (format, header) = format::recognise(&mut lines, options)?;
    let mut rows = Rows::new(format, header, choices)?;
    let wanted: Vec<_> = rows
        .columns()
        .map(|column| (column, rows.header[column].clone()))
        .collect();

    let (mut line, mut row) = (Vec::new(), Row::default());
    while let Some(number) = lines.next(&mut line)? {
        if line.trim_ascii().is_empty() {
            continue;
        }
        let split = match format {
            Format::AccessLog => access_log::split(&line, &mut row).ok_or_else(|| {
                "not an access log's line: `client - user [time] \"request\" …`".to_owned()
            }),
            Format::Json => json::split(&line, &wanted, &mut row),
            Format::Table { separator } => {
                // W3C logs list their fields with spaces even when the rows have tabs.
                let separator = if separator == b' ' && line.contains(&b'\t') {
                    b'\t'
                } else {
                    separator
                };
                table::read_row(&line, separator, &mut lines, &mut row)?;
                match (row.width(), rows.header.len()) {
                    (0, _) => continue,
                    (width, columns) if width > columns => {
                        Err(format!("{width} fields, but the header has {columns}"))
                    }
                    _ => Ok(()),
                }
            }
        };
        if let Err(cause) = split.and_then(|()| rows.push(number, &row)) {
            // Files that were joined end to end repeat their header.
            let repeats_header =
                matches!(format, Format::Table { .. }) && row.to_strings() == rows.header;
            if !repeats_header && !line.starts_with(b"#") {
                rows.leave_out(number, cause);
            }
            if rows.unreadable.count >= HOPELESS && rows.mostly_unreadable() {
                break;
            }
        }
    }
    rows.finish(name)
}

/// One choice of key and cost, and the requests read with it.
struct Charge {
    key_columns: Vec<usize>,
    cost: Cost,
    /// An empty value in the plain trace's optional `cost` column means 1.
    cost_is_optional: bool,
    keys: Names,
    requests: Vec<Request>,
    key: String,
    tokens: u64,
}

struct Rows {
    format: Format,
    header: Vec<String>,
    time_columns: Vec<usize>,
    date_column: Option<usize>,
    node_columns: Vec<usize>,
    charges: Vec<Charge>,
    times: Times,
    nodes: Names,
    unreadable: Unreadable,
    scratch: Vec<u8>,
}

impl Rows {
    fn new(format: Format, header: Vec<String>, choices: &[Columns]) -> Result<Self, Fault> {
        let options = &choices[0];
        let time_columns = options.time_columns(&header).map_err(Fault::new)?;
        let charges = choices.iter().map(|choice| Charge::new(&header, choice));
        Ok(Self {
            times: Times::new(
                options.time_format.as_deref(),
                columns::split_unit(&header[time_columns[0]]),
            )?,
            date_column: columns::date_column(&header).filter(|date| !time_columns.contains(date)),
            time_columns,
            node_columns: options.node_columns(&header).map_err(Fault::new)?,
            charges: charges.collect::<Result<_, _>>().map_err(Fault::new)?,
            nodes: Names::default(),
            unreadable: Unreadable::default(),
            scratch: Vec::new(),
            format,
            header,
        })
    }

    /// Every column that is read.
    fn columns(&self) -> impl Iterator<Item = usize> {
        let charged = self
            .charges
            .iter()
            .flat_map(|charge| charge.key_columns.iter().chain(&charge.cost.columns));
        self.time_columns
            .iter()
            .chain(&self.date_column)
            .chain(&self.node_columns)
            .chain(charged)
            .copied()
    }

    /// Adds the row to every charge, or to none.
    fn push(&mut self, line: u64, row: &Row) -> Result<(), String> {
        // Spreadsheets separate with semicolons where the comma marks decimals.
        let points_group = matches!(self.format, Format::Table { separator: b';' })
            && !self.times.rule_out_decimal_commas();
        for charge in &mut self.charges {
            charge.read(row, &self.header, points_group, &mut self.scratch)?;
        }
        let node = text("node", row.join(&self.node_columns, &mut self.scratch))?;
        if self.nodes.len() > usize::from(u16::MAX) && !self.nodes.contains(node) {
            return Err("the node column has more than 65536 values".to_owned());
        }
        let mut scratch = Vec::new();
        let pushed = self
            .times
            .push(line, row.join(&self.time_columns, &mut scratch));
        if let Err(cause) = pushed {
            // The column may hold only the time of day.
            let with_date: Vec<_> = self
                .date_column
                .iter()
                .chain(&self.time_columns)
                .copied()
                .collect();
            if self.date_column.is_none()
                || self
                    .times
                    .push(line, row.join(&with_date, &mut scratch))
                    .is_err()
            {
                return Err(cause);
            }
            (self.time_columns, self.date_column) = (with_date, None);
        }
        let node = (!node.is_empty()).then(|| intern(&mut self.nodes, node) as u16);
        for charge in &mut self.charges {
            let key = intern(&mut charge.keys, &charge.key) as u32;
            charge.requests.push(Request {
                time: 0,
                cost: charge.tokens,
                key,
                node,
            });
        }
        Ok(())
    }

    fn leave_out(&mut self, line: u64, cause: String) {
        self.unreadable.count += 1;
        if self.unreadable.examples.len() < EXAMPLES {
            self.unreadable.examples.push((line, cause));
        }
    }

    /// Then the file is not what it seemed, and the rest of it would mislead.
    fn mostly_unreadable(&self) -> bool {
        self.unreadable.count > self.charges[0].requests.len() as u64
    }

    fn finish(self, name: &str) -> Result<Vec<Trace>, Fault> {
        let format = self.format;
        let read = self.charges[0].requests.len() as u64;
        if self.mostly_unreadable() {
            let Unreadable { count, examples } = &self.unreadable;
            let (line, cause) = &examples[0];
            return Err(Fault::at(
                *line,
                format!(
                    "{cause} ({count} of {} lines are unreadable as {format})",
                    count + read
                ),
            ));
        }
        if read == 0 {
            return Err(Fault::new("there are no requests below the header"));
        }
        let readings: Vec<_> = self
            .charges
            .iter()
            .map(|charge| self.describe(charge))
            .collect();
        let (times, epoch) = self.times.finish()?;
        let out_of_order = times.windows(2).filter(|pair| pair[1] < pair[0]).count();
        let traces = self
            .charges
            .into_iter()
            .zip(readings)
            .map(|(charge, reading)| {
                let mut requests = charge.requests;
                for (request, &time) in requests.iter_mut().zip(&times) {
                    request.time = time;
                }
                if out_of_order > 0 {
                    requests.sort_by_key(|request| request.time);
                }
                requests.shrink_to_fit();
                Trace {
                    requests,
                    keys: charge.keys.into_iter().collect(),
                    nodes: self.nodes.iter().cloned().collect(),
                    epoch: epoch.map(Duration::from_nanos),
                    name: name.to_owned(),
                    reading,
                    out_of_order,
                    unreadable: self.unreadable.clone(),
                }
            });
        Ok(traces.collect())
    }

    fn describe(&self, charge: &Charge) -> String {
        let format = self.format;
        let names = |columns: &[usize]| -> Vec<String> {
            columns
                .iter()
                .map(|&column| quoted(self.header[column].as_bytes()))
                .collect()
        };
        let key = match names(&charge.key_columns).join("+") {
            none if none.is_empty() => "no key column, so one key".to_owned(),
            key => format!("key {key}"),
        };
        let mut cost = names(&charge.cost.columns);
        if charge.cost.fixed > 0 || cost.is_empty() {
            cost.push(charge.cost.fixed.to_string());
        }
        if charge.requests.iter().all(|request| request.cost == 1) {
            cost = vec!["1".to_owned()];
        }
        format!(
            "{format}; time {}, {key}, cost {}",
            names(&self.time_columns).join("+"),
            cost.join("+")
        )
    }
}

impl Charge {
    fn new(header: &[String], choice: &Columns) -> Result<Self, String> {
        let cost = choice.cost_columns(header)?;
        Ok(Self {
            key_columns: choice.key_columns(header)?,
            cost_is_optional: matches!(cost.columns[..], [column] if columns::plain(&header[column]) == "cost"),
            cost,
            keys: Names::default(),
            requests: Vec::new(),
            key: "all".to_owned(),
            tokens: 0,
        })
    }

    /// Holds the row's key and cost until the whole row is known to be readable.
    fn read(
        &mut self,
        row: &Row,
        header: &[String],
        points_group: bool,
        scratch: &mut Vec<u8>,
    ) -> Result<(), String> {
        if !self.key_columns.is_empty() {
            match text("key", row.join(&self.key_columns, scratch))? {
                "" => return Err("the key is missing".to_owned()),
                key => key.clone_into(&mut self.key),
            }
        }
        self.tokens = self.cost.fixed;
        for &column in &self.cost.columns {
            let tokens = match row.get(column) {
                b"" if self.cost_is_optional => Some(1),
                // An access log's size of an empty body.
                b"-" => Some(self.cost_is_optional.into()),
                field => str::from_utf8(field)
                    .ok()
                    .and_then(|text| number::whole(text, points_group)),
            };
            self.tokens = self.tokens.saturating_add(tokens.ok_or_else(|| {
                let (name, value) = (quoted(header[column].as_bytes()), quoted(row.get(column)));
                format!("the cost {value} in {name} is not a plain whole number")
            })?);
        }
        Ok(())
    }
}

/// The error leaves the value out: a key may be a secret.
fn text<'a>(role: &str, field: &'a [u8]) -> Result<&'a str, String> {
    if field.len() > MAX_KEY_BYTES {
        return Err(format!("the {role} is longer than {MAX_KEY_BYTES} bytes"));
    }
    str::from_utf8(field)
        .map_err(|_| format!("the {role} is not UTF-8; save the file in that encoding"))
}

fn intern(names: &mut Names, name: &str) -> usize {
    names
        .get_index_of(name)
        .unwrap_or_else(|| names.insert_full(name.into()).0)
}
