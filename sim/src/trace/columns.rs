//! Which columns hold a request's time, key, cost and node.

use serde::{Deserialize, Serialize};

use super::quoted;

/// The usual names of each column, without case or punctuation, likeliest first.
const TIME_NAMES: &[&str] = &[
    "timestamp",
    "datetime",
    "ts",
    "timeiso8601",
    "timelocal",
    "starttime",
    "startutc",
    "edgestarttimestamp",
    "eventtime",
    "createdat",
    "unixtime",
    "epoch",
    "msec",
    "time",
    "date",
    "arrival",
    "arrivaltime",
    "seconds",
    "t",
];
const KEY_NAMES: &[&str] = &[
    "key",
    "apikey",
    "client",
    "clientid",
    "clientip",
    "clienthost",
    "remoteaddr",
    "remoteip",
    "remotehost",
    "remoteaddress",
    "sourceip",
    "srcip",
    "cip",
    "ip",
    "ipaddress",
    "userid",
    "user",
    "username",
    "tenant",
    "tenantid",
    "account",
    "accountid",
    "customer",
    "customerid",
    "host",
];

/// Names the columns of a trace. Those left out are found by their usual names.
///
/// Case, spaces and punctuation in a name do not matter, `#2` is the second column, and `a+b`
/// combines two.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Columns {
    /// When the request arrived.
    pub time: Option<String>,
    /// How times are written, where the file does not show it: a unit (`s`, `ms`, `us`, `ns`) or
    /// a `strptime` format such as `%d/%m/%Y %H:%M:%S`.
    pub time_format: Option<String>,
    /// Whose quota is charged. With `none`, or no such column, all requests share one key.
    pub key: Option<String>,
    /// The tokens charged: a sum of columns and whole numbers. With no such column, 1.
    pub cost: Option<String>,
    /// The node that received the request, or `none` to ignore that column.
    pub node: Option<String>,
}

/// A cost is `fixed` plus the values in `columns`.
pub(super) struct Cost {
    pub fixed: u64,
    pub columns: Vec<usize>,
}

impl Columns {
    pub(super) fn time_columns(&self, names: &[String]) -> Result<Vec<usize>, String> {
        if let Some(time) = &self.time {
            return combined("time", time, names);
        }
        let timed = || names.iter().position(|name| split_unit(name).is_some());
        let time = first_of(names, TIME_NAMES).or_else(timed).ok_or_else(|| {
            format!(
                "no time column among {}; name it with the `time` option",
                list(names)
            )
        })?;
        Ok(vec![time])
    }

    pub(super) fn key_columns(&self, names: &[String]) -> Result<Vec<usize>, String> {
        optional("key", self.key.as_deref(), names, KEY_NAMES)
    }

    pub(super) fn node_columns(&self, names: &[String]) -> Result<Vec<usize>, String> {
        let usual = names.iter().position(|name| plain(name) == "node");
        match &self.node {
            None => Ok(usual.into_iter().collect()),
            named => optional("node", named.as_deref(), names, &[]),
        }
    }

    pub(super) fn cost_columns(&self, names: &[String]) -> Result<Cost, String> {
        let Some(sum) = &self.cost else {
            let usual = names.iter().position(|name| plain(name) == "cost");
            return Ok(Cost {
                fixed: usual.is_none().into(),
                columns: usual.into_iter().collect(),
            });
        };
        let mut cost = Cost {
            fixed: 0,
            columns: Vec::new(),
        };
        for term in sum.split('+') {
            match term.trim().parse::<u64>() {
                Ok(number) => cost.fixed = cost.fixed.saturating_add(number),
                Err(_) => cost.columns.extend(combined("cost", term, names)?),
            }
        }
        Ok(cost)
    }
}

/// How much a line looks like the header: 0 without a time column, and more for each known name.
pub(super) fn likeness_to_header(names: &[String], options: &Columns) -> usize {
    let by_position = options
        .time
        .as_ref()
        .is_some_and(|time| time.starts_with('#'));
    let usual = Columns::default();
    if (if by_position { &usual } else { options })
        .time_columns(names)
        .is_err()
    {
        return 0;
    }
    let known = |name: &&String| {
        let name = plain(name);
        [TIME_NAMES, KEY_NAMES, &["cost", "node"]]
            .iter()
            .any(|usual| usual.contains(&&*name))
    };
    // Tells a header from a line above it such as `Date,2024-05-01`.
    let has_values = names
        .iter()
        .any(|name| name.starts_with(|first: char| first.is_ascii_digit()));
    names.iter().filter(known).count().max(1) + usize::from(!has_values)
}

/// The date column that goes with a time column, if the file has the two apart.
pub(super) fn date_column(names: &[String]) -> Option<usize> {
    first_of(names, &["date", "day"])
}

/// The unit of a time column named like `time_ms` or `Timestamp (µs)`.
pub(super) fn split_unit(name: &str) -> Option<&'static str> {
    let name = plain(name);
    [
        "ms", "millis", "us", "µs", "micros", "ns", "nanos", "s", "sec", "seconds", "utc",
    ]
    .into_iter()
    .find(|unit| {
        name.strip_suffix(unit)
            .is_some_and(|stem| TIME_NAMES.contains(&stem))
    })
}

pub(super) fn missing(role: &str, wanted: &str, names: &[String]) -> String {
    format!(
        "there is no {role} column {}; the columns are {}",
        quoted(wanted.trim().as_bytes()),
        list(names)
    )
}

pub(super) fn list(names: &[String]) -> String {
    const SHOWN: usize = 40;
    let shown: Vec<_> = names
        .iter()
        .take(SHOWN)
        .map(|name| quoted(name.as_bytes()))
        .collect();
    shown.join(", ") + if names.len() > SHOWN { ", …" } else { "" }
}

pub(super) fn plain(name: &str) -> String {
    name.chars()
        .filter(|c| c.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .collect()
}

fn optional(
    role: &str,
    named: Option<&str>,
    names: &[String],
    usual: &[&str],
) -> Result<Vec<usize>, String> {
    match named {
        None => Ok(first_of(names, usual).into_iter().collect()),
        Some("none") => Ok(Vec::new()),
        Some(named) => combined(role, named, names),
    }
}

fn combined(role: &str, terms: &str, names: &[String]) -> Result<Vec<usize>, String> {
    let column = |term: &str| find(names, term.trim()).ok_or_else(|| missing(role, term, names));
    terms.split('+').map(column).collect()
}

fn find(names: &[String], wanted: &str) -> Option<usize> {
    if let Some(position) = wanted
        .strip_prefix('#')
        .and_then(|digits| digits.parse::<usize>().ok())
    {
        return position.checked_sub(1).filter(|&index| index < names.len());
    }
    let exact = names.iter().position(|name| name == wanted);
    let wanted = plain(wanted);
    exact
        .or_else(|| first_of(names, &[&wanted]))
        .filter(|_| !wanted.is_empty())
}

/// The column with the earliest of the `usual` names, as its whole name or as the end of its path.
fn first_of(names: &[String], usual: &[&str]) -> Option<usize> {
    let rank = |name: &str| {
        let name = plain(name);
        usual.iter().position(|usual| *usual == name)
    };
    let ranked = names.iter().enumerate().filter_map(|(column, name)| {
        let nested = || Some((rank(name.rsplit_once('.')?.1)?, true));
        Some((
            rank(name).map(|rank| (rank, false)).or_else(nested)?,
            column,
        ))
    });
    ranked.min().map(|(_, column)| column)
}
