//! Splits the lines of a CSV or TSV file.
//!
//! A CSV library lets one unclosed quote swallow the rest of the file. Logs have such lines, so
//! here a quote counts only if it is closed properly, and is otherwise ordinary text.

use memchr::memchr;

use super::Fault;
use super::lines::{Lines, MAX_LINE};
use super::row::Row;

pub(super) const SEPARATORS: [u8; 5] = *b",\t;| ";
/// The most line breaks inside the quoted fields of one row.
const MAX_BREAKS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Quotes {
    Closed,
    /// The text ends inside a quoted field.
    Open,
    /// A quoted field has a quote in its middle.
    Stray,
}

/// Splits a row that starts on `line`, taking further lines if a quoted field goes on.
pub(super) fn read_row(
    line: &[u8],
    separator: u8,
    lines: &mut Lines,
    row: &mut Row,
) -> Result<(), Fault> {
    if split(line, separator, row) != Quotes::Open {
        return Ok(());
    }
    let mut joined = line.to_vec();
    for distance in 0..MAX_BREAKS {
        let Some(next) = lines.peek(distance)?.filter(|_| joined.len() < MAX_LINE) else {
            break;
        };
        joined.push(b'\n');
        joined.extend_from_slice(next);
        if !next.contains(&b'"') {
            continue;
        }
        match split(&joined, separator, row) {
            Quotes::Closed => {
                lines.skip(distance + 1);
                return Ok(());
            }
            Quotes::Open => {}
            Quotes::Stray => break,
        }
    }
    split(line, separator, row);
    Ok(())
}

pub(super) fn split(line: &[u8], separator: u8, row: &mut Row) -> Quotes {
    row.clear();
    let mut quotes = Quotes::Closed;
    let mut unquoted = Vec::new();
    let mut rest = line;
    loop {
        rest = skip_spaces(rest);
        let end = match rest
            .first()
            .filter(|&&first| first == b'"')
            .map(|_| closing_quote(rest, separator))
        {
            Some(Ok(close)) => {
                row.push(undouble(&rest[1..close], &mut unquoted));
                memchr(separator, &rest[close..]).map(|after| close + after)
            }
            flaw => {
                if let (Some(Err(flaw)), Quotes::Closed) = (flaw, quotes) {
                    quotes = flaw;
                }
                let end = memchr(separator, rest);
                row.push(&rest[..end.unwrap_or(rest.len())]);
                end
            }
        };
        match end {
            Some(end) => rest = &rest[end + 1..],
            None => return quotes,
        }
    }
}

fn skip_spaces(text: &[u8]) -> &[u8] {
    &text[text.iter().take_while(|&&byte| byte == b' ').count()..]
}

fn closing_quote(field: &[u8], separator: u8) -> Result<usize, Quotes> {
    let mut from = 1;
    loop {
        let quote = from + memchr(b'"', &field[from..]).ok_or(Quotes::Open)?;
        let after = &field[quote + 1..];
        if after.first() == Some(&b'"') {
            from = quote + 2;
        } else if after.first() == Some(&separator)
            || skip_spaces(after)
                .first()
                .is_none_or(|&next| next == separator)
        {
            return Ok(quote);
        } else {
            return Err(Quotes::Stray);
        }
    }
}

fn undouble<'a>(field: &'a [u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
    if memchr(b'"', field).is_none() {
        return field;
    }
    scratch.clear();
    let mut second_of_pair = true;
    scratch.extend(field.iter().filter(|&&byte| {
        second_of_pair ^= byte == b'"';
        byte != b'"' || second_of_pair
    }));
    scratch
}
