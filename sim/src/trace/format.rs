//! Recognises a trace's format, and the names of its columns, from its first lines.

use std::fmt;

use indexmap::IndexSet;

use super::columns::{self, Columns};
use super::lines::Lines;
use super::row::Row;
use super::{Fault, access_log, json, quoted, table};

/// How far down the header, or the first request, may be.
const PREAMBLE_LINES: usize = 100;
const MAX_COLUMNS: usize = 4096;
/// The fields of a JSON Lines file are those seen on this many lines.
const JSON_SAMPLE_LINES: usize = 1000;
const JSON_SAMPLE_BYTES: usize = 16 << 20;
const NOT_JSON_LINES: &str = "this is not JSON Lines, which has one whole object on each line; `jq -c '.[]'` converts an array";

#[derive(Clone, Copy)]
pub(super) enum Format {
    AccessLog,
    Json,
    Table { separator: u8 },
}

/// Returns the format and the columns' names, and leaves `lines` after any header.
pub(super) fn recognise(
    lines: &mut Lines,
    options: &Columns,
) -> Result<(Format, Vec<String>), Fault> {
    let mut row = Row::default();
    let mut header: Option<Header> = None;
    let mut widest: Option<Header> = None;
    for index in 0..PREAMBLE_LINES {
        let Some(line) = lines.peek(index)? else {
            break;
        };
        if header.is_none() {
            if json::walk(line, &mut |_, _| ()).is_ok() {
                return Ok((Format::Json, json_fields(lines)?));
            }
            if matches!(line.trim_ascii(), b"[" | b"{" | [b'[', b'{', ..]) {
                return Err(Fault::at(index as u64 + 1, NOT_JSON_LINES));
            }
            if access_log::split(line, &mut row).is_some() {
                return Ok((
                    Format::AccessLog,
                    access_log::COLUMNS.map(String::from).into(),
                ));
            }
        }
        for separator in table::SEPARATORS {
            table::split(without_comment_mark(line), separator, &mut row);
            if row.width() > MAX_COLUMNS {
                if separator == b' ' || header.is_some() {
                    continue;
                }
                return Err(Fault::at(
                    index as u64 + 1,
                    format!("the line has more than the limit of {MAX_COLUMNS} columns"),
                ));
            }
            let names = row.to_strings();
            let likeness = columns::likeness_to_header(&names, options);
            // Prose splits at spaces too, so such a header must be mostly known names.
            let plausible =
                separator != b' ' || 2 * likeness > names.len() || line.starts_with(b"#Fields:");
            let candidate = Header {
                index,
                separator,
                likeness,
                names,
            };
            if plausible && likeness > header.as_ref().map_or(0, |best| best.likeness) {
                header = Some(candidate);
            } else if separator != b' '
                && candidate.names.len() > widest.as_ref().map_or(0, |widest| widest.names.len())
            {
                widest = Some(candidate);
            }
        }
    }
    match (header, widest) {
        (
            Some(Header {
                index,
                separator,
                names,
                ..
            }),
            _,
        ) => {
            lines.skip(index + 1);
            Ok((Format::Table { separator }, names))
        }
        (None, Some(widest))
            if options
                .time
                .as_ref()
                .is_some_and(|time| time.starts_with('#')) =>
        {
            let names = (1..=widest.names.len()).map(|position| format!("#{position}"));
            Ok((
                Format::Table {
                    separator: widest.separator,
                },
                names.collect(),
            ))
        }
        (None, Some(widest)) => Err(unrecognised(&widest, options)),
        (None, None) => Err(Fault::new("the file is empty")),
    }
}

struct Header {
    index: usize,
    separator: u8,
    likeness: usize,
    names: Vec<String>,
}

/// Some writers put their header in a comment: `# time,key` or the W3C's `#Fields: date time`.
fn without_comment_mark(line: &[u8]) -> &[u8] {
    match line
        .strip_prefix(b"#Fields:")
        .or_else(|| line.strip_prefix(b"# "))
    {
        Some(header) => header,
        None => line,
    }
}

fn json_fields(lines: &mut Lines) -> Result<Vec<String>, Fault> {
    let mut names = IndexSet::new();
    let mut bytes = 0;
    for index in 0..JSON_SAMPLE_LINES {
        let Some(line) = lines.peek(index)?.filter(|_| bytes < JSON_SAMPLE_BYTES) else {
            break;
        };
        bytes += line.len();
        // A broken line is reported when its turn comes.
        let _ = json::walk(line, &mut |path, _| {
            names.insert(path.to_owned());
        });
    }
    // These two are optional on each line, so they may first appear further down.
    names.extend(["cost", "node"].map(String::from));
    Ok(names.into_iter().collect())
}

fn unrecognised(widest: &Header, options: &Columns) -> Fault {
    let first = widest
        .names
        .iter()
        .find(|name| !name.is_empty())
        .map_or("", String::as_str);
    let cause = if widest.names.iter().any(|name| name.contains('\0')) {
        "this is not a text file; a trace is an access log, CSV, TSV or JSON Lines, gzipped or not"
            .to_owned()
    } else if widest.names.len() < 2 {
        format!(
            "{} is not a line of an access log, a JSON object, or a header such as `time,key`",
            quoted(first.as_bytes())
        )
    } else if let Some(time) = &options.time {
        columns::missing("time", time, &widest.names)
    } else {
        format!(
            "no time column among {}; name it with the `time` option, or as `#1` if the file has no header",
            columns::list(&widest.names)
        )
    };
    Fault::at(widest.index as u64 + 1, cause)
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::AccessLog => "access log",
            Self::Json => "JSON Lines",
            Self::Table { separator: b'\t' } => "TSV",
            Self::Table { .. } => "CSV",
        })
    }
}
