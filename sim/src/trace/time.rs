//! Reads the time column.
//!
//! Some spellings have two readings: `01/02/2024` is in January or February, and `1,234` is about
//! one or about a thousand. Both are kept until another row of the file allows only one.

use jiff::civil::{Date, Time};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::Offset;

use super::number::{BILLION, billionths};
use super::{Fault, quoted};

/// Date layouts. Where there are two, the file decides between them.
const DATES: &[[&str; 2]] = &[
    ["%Y-%m-%d"; 2],
    ["%d/%b/%Y"; 2],
    ["%Y/%m/%d"; 2],
    ["%Y.%m.%d"; 2],
    ["%d.%m.%Y"; 2],
    ["%d.%m.%y"; 2],
    ["%m/%d/%Y", "%d/%m/%Y"],
    ["%m/%d/%y", "%d/%m/%y"],
    ["%m-%d-%Y", "%d-%m-%Y"],
    ["%d-%b-%Y"; 2],
    ["%d-%b-%y"; 2],
    ["%d %b %Y"; 2],
    ["%d %B %Y"; 2],
    ["%b %d, %Y"; 2],
    ["%B %d, %Y"; 2],
    ["%b %d %Y"; 2],
    ["%a, %d %b %Y"; 2],
    ["%Y%m%d"; 2],
];
const CLOCKS: [&str; 5] = [
    "%H:%M:%S%.f",
    "%I:%M:%S%.f %p",
    "%I:%M %p",
    "%H:%M",
    "%H%M%S%.f",
];
/// A smaller number of seconds counts from the start of the trace, a larger one from 1970.
const FIRST_UNIX_TIME: i64 = 100_000_000 * BILLION as i64;

/// Nanoseconds by the first convention (month first, decimal point) and by the second.
type Readings = [Option<i64>; 2];

enum Spelling {
    Any,
    /// A number of this many nanoseconds.
    Unit(i128),
    Strptime(String),
}

/// The times read so far.
pub(super) struct Times {
    spelling: Spelling,
    values: Vec<i64>,
    /// The convention that the file has shown.
    convention: Option<usize>,
    /// Until then: the index and second reading of each time that has two, and the first example.
    doubts: Vec<(usize, i64)>,
    first_doubt: Option<(u64, String)>,
    /// Nearly every row has the date of the row before it.
    last_date: (String, [Option<Date>; 2]),
}

impl Times {
    /// `format` is the user's; `unit` comes from the column's name.
    pub fn new(format: Option<&str>, unit: Option<&str>) -> Result<Self, Fault> {
        let spelling = match (format, format.or(unit)) {
            (Some("s"), _) => Spelling::Unit(BILLION),
            (_, Some("ms" | "millis")) => Spelling::Unit(1_000_000),
            (_, Some("us" | "µs" | "micros")) => Spelling::Unit(1000),
            (_, Some("ns" | "nanos")) => Spelling::Unit(1),
            (Some(format), _) if format.contains('%') => Spelling::Strptime(format.to_owned()),
            (Some(format), _) => {
                return Err(Fault::new(format!(
                    "the time format {} is not `s`, `ms`, `us`, `ns` or a format like `%d/%m/%Y %H:%M:%S`",
                    quoted(format.as_bytes())
                )));
            }
            (None, _) => Spelling::Any,
        };
        Ok(Self {
            spelling,
            values: Vec::new(),
            convention: None,
            doubts: Vec::new(),
            first_doubt: None,
            last_date: Default::default(),
        })
    }

    pub fn push(&mut self, line: u64, field: &[u8]) -> Result<(), String> {
        let readings = str::from_utf8(field).map_or([None; 2], |text| self.read(text));
        let Some(value) = self
            .convention
            .map_or(readings[0].or(readings[1]), |convention| {
                readings[convention]
            })
        else {
            return Err(match (field.is_empty(), readings, &self.spelling) {
                (true, ..) => "the time is missing".to_owned(),
                (_, [None, None], Spelling::Strptime(format)) => {
                    format!("the time {} does not match `{format}`", quoted(field))
                }
                (_, [None, None], _) => format!(
                    "{} is not a number of seconds or a date with a time of day",
                    quoted(field)
                ),
                _ => format!(
                    "the time {} is not written like those before it",
                    quoted(field)
                ),
            });
        };
        if self
            .values
            .first()
            .is_some_and(|&first| (first < FIRST_UNIX_TIME) != (value < FIRST_UNIX_TIME))
        {
            return Err(format!(
                "the time {} mixes dates with seconds from the start",
                quoted(field)
            ));
        }
        match (self.convention, readings) {
            (None, [Some(first), Some(second)]) if first != second => {
                self.doubts.push((self.values.len(), second));
                self.first_doubt
                    .get_or_insert_with(|| (line, quoted(field)));
            }
            (None, [Some(_), None]) => self.settle(0),
            (None, [None, Some(_)]) => self.settle(1),
            _ => {}
        }
        self.values.push(value);
        Ok(())
    }

    pub fn rule_out_decimal_commas(&self) -> bool {
        self.convention == Some(0)
    }

    fn settle(&mut self, convention: usize) {
        self.convention = Some(convention);
        for (index, second) in std::mem::take(&mut self.doubts) {
            if convention == 1 {
                self.values[index] = second;
            }
        }
    }

    /// Returns the times in nanoseconds from the start, and the start's Unix time if it has one.
    pub fn finish(self) -> Result<(Vec<u64>, Option<u64>), Fault> {
        let earliest = self.values.iter().copied().min().unwrap_or(0);
        let dated = earliest >= FIRST_UNIX_TIME;
        if let (Some(&(index, second)), Some((line, example))) =
            (self.doubts.first(), &self.first_doubt)
        {
            // Within one day, either reading gives the same trace.
            let shift = second - self.values[index];
            let same_shift = |&(index, second): &(usize, i64)| second - self.values[index] == shift;
            if !(dated
                && self.doubts.len() == self.values.len()
                && self.doubts.iter().all(same_shift))
            {
                let advice = if dated {
                    "the day or the month may come first; set the time format, for example to `%d/%m/%Y %H:%M:%S`"
                } else {
                    "the comma may mark decimals or thousands; write `1.234` or `1234`"
                };
                return Err(Fault::at(
                    *line,
                    format!("the time {example} is ambiguous: {advice}"),
                ));
            }
        }
        let start = if dated { earliest } else { earliest.min(0) };
        let times = self
            .values
            .into_iter()
            .map(|time| time.abs_diff(start))
            .collect();
        Ok((times, dated.then_some(start.unsigned_abs())))
    }

    fn read(&mut self, text: &str) -> Readings {
        let unit = match &self.spelling {
            Spelling::Strptime(format) => return [by_format(format, text); 2],
            Spelling::Unit(unit) => Some(*unit),
            Spelling::Any => None,
        };
        if text.contains([':', 'T']) {
            return self
                .read_date_and_time(text.trim_matches(['[', ']']))
                .unwrap_or_default();
        }
        let number = |mark| billionths(text, mark).and_then(|value| from_number(value, unit));
        match number('.') {
            // The format defines `1.234` as a decimal, unless the file has shown decimal commas.
            point if !text.contains([',', '.']) => [point; 2],
            Some(point) if self.convention != Some(1) && !text.contains(',') => [Some(point), None],
            point => [point, number(',')],
        }
    }

    fn read_date_and_time(&mut self, text: &str) -> Option<Readings> {
        let (last, _) = &self.last_date;
        if last.is_empty() || !text.strip_prefix(last.as_str()).is_some_and(ends_date) {
            self.last_date = read_date(text)?;
        }
        let (date, dates) = &self.last_date;
        let (time, offset) = read_clock(
            text[date.len()..].trim_start_matches(['T', 't', ' ', ':', ',', '_', '-', '@']),
        )?;
        Some(dates.map(|date| unix_nanos(date?, time, offset)))
    }
}

fn from_number(billionths: i128, unit: Option<i128>) -> Option<i64> {
    // A Unix time shows its unit by its size.
    let unit = unit.unwrap_or(match billionths / BILLION {
        ..100_000_000_000 => BILLION,
        100_000_000_000..100_000_000_000_000 => 1_000_000,
        100_000_000_000_000..100_000_000_000_000_000 => 1000,
        _ => 1,
    });
    i64::try_from(billionths / (BILLION / unit))
        .ok()
        .filter(|&nanos| nanos > -FIRST_UNIX_TIME)
}

fn ends_date(rest: &str) -> bool {
    !rest.starts_with(|next: char| next.is_ascii_digit())
}

/// The date that `text` starts with, as written and as read.
fn read_date(text: &str) -> Option<(String, [Option<Date>; 2])> {
    DATES.iter().find_map(|layouts| {
        let readings = layouts.map(|layout| {
            let (fields, length) = BrokenDownTime::parse_prefix(layout, text).ok()?;
            let date = fields.to_date().ok().filter(|date| date.year() > 1973)?;
            ends_date(text.get(length..)?).then_some((date, length))
        });
        let (_, length) = readings[0].or(readings[1])?;
        Some((
            text[..length].to_owned(),
            readings.map(|reading| reading.map(|(date, _)| date)),
        ))
    })
}

fn read_clock(text: &str) -> Option<(Time, Offset)> {
    CLOCKS.iter().find_map(|layout| {
        let (fields, length) = BrokenDownTime::parse_prefix(layout, text).ok()?;
        let rest = text.get(length..)?;
        // Java and Python write milliseconds after a comma.
        if let Some(fraction) = rest.strip_prefix(',') {
            return read_clock(&format!("{}.{fraction}", &text[..length]));
        }
        Some((fields.to_time().ok()?, read_offset(rest.trim_start())?))
    })
}

fn read_offset(text: &str) -> Option<Offset> {
    let text = ["UTC", "GMT", "Z", "z"]
        .iter()
        .find_map(|name| text.strip_prefix(name))
        .unwrap_or(text);
    if text.is_empty() {
        return Some(Offset::UTC);
    }
    // A zone's name may follow its offset.
    let offset = text.split(' ').next()?;
    let layout = if offset.len() == "+0100".len() {
        "%z"
    } else {
        "%:::z"
    };
    BrokenDownTime::parse(layout, offset).ok()?.offset()
}

fn by_format(format: &str, text: &str) -> Option<i64> {
    let fields = BrokenDownTime::parse(format, text).ok()?;
    if let Ok(timestamp) = fields.to_timestamp() {
        return timestamp.as_nanosecond().try_into().ok();
    }
    let date = match (fields.year(), fields.month(), fields.day()) {
        // A time of day alone counts from midnight, and syslog's dates have no year.
        (None, None, None) => Date::constant(1970, 1, 1),
        (None, Some(month), Some(day)) => Date::new(2000, month, day).ok()?,
        _ => fields.to_date().ok()?,
    };
    unix_nanos(date, fields.to_time().ok()?, Offset::UTC)
}

fn unix_nanos(date: Date, time: Time, offset: Offset) -> Option<i64> {
    offset
        .to_timestamp(date.to_datetime(time))
        .ok()?
        .as_nanosecond()
        .try_into()
        .ok()
}
