//! Numbers as a reader wants them.

use crate::check::RuleReport;

impl RuleReport {
    /// The headings of [`cells`](Self::cells).
    pub const HEADINGS: [&'static str; 7] = [
        "policy",
        "tokens offered",
        "admitted",
        "central",
        "shortfall",
        "overshoot",
        "bound",
    ];

    /// The policy's row of a table.
    pub fn cells(&self) -> [String; 7] {
        [
            self.name.clone(),
            count(self.tokens.offered),
            count(self.tokens.admitted),
            count(self.tokens.central),
            percent(self.shortfall),
            percent(self.overshoot),
            percent(self.bound),
        ]
    }
}

/// A fraction as a percentage, such as `12.5%`. Only zero is shown as `0%`.
pub fn percent(fraction: f64) -> String {
    match fraction * 100.0 {
        tiny if tiny > 0.0 && tiny < 0.005 => "<0.01%".to_owned(),
        percent => short(percent) + "%",
    }
}

/// A wait, or a dash for none.
pub fn milliseconds(wait: f64) -> String {
    if wait > 0.0 {
        short(wait) + " ms"
    } else {
        "–".to_owned()
    }
}

pub(super) fn seconds(seconds: f64) -> String {
    let (unit, name) = time_unit(seconds);
    format!("{} {name}", short(seconds / unit))
}

/// The unit that suits a span of this many seconds, in seconds, and its name.
pub(super) fn time_unit(seconds: f64) -> (f64, &'static str) {
    let units = [(86_400.0, "d"), (3600.0, "h"), (60.0, "min")];
    units
        .into_iter()
        .find(|(unit, _)| seconds >= 4.0 * unit)
        .unwrap_or((1.0, "s"))
}

pub(super) fn count(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", self::count(count / 1000), count % 1000),
    }
}

/// About three digits, without zeros at the end.
pub(super) fn short(number: f64) -> String {
    let decimals = if number.abs() >= 100.0 {
        0
    } else if number.abs() >= 10.0 {
        1
    } else {
        2
    };
    rounded(number, decimals).to_string()
}

/// An axis label: `1500000` is `1.5M`.
pub(super) fn tick(number: f64) -> String {
    let prefixes = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (size, prefix) = prefixes
        .into_iter()
        .find(|(size, _)| number.abs() >= *size)
        .unwrap_or((1.0, ""));
    format!("{}{prefix}", rounded(number / size, 6))
}

pub(super) fn rounded(number: f64, decimals: i32) -> f64 {
    let scale = 10_f64.powi(decimals);
    // Adding zero turns -0 into 0.
    (number * scale).round() / scale + 0.0
}
