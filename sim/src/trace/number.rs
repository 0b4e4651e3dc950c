//! Decimal numbers as programs and spreadsheets write them, without rounding.

pub(super) const BILLION: i128 = 1_000_000_000;

/// The number in billionths, if `text` is one with this decimal mark.
pub(super) fn billionths(text: &str, decimal_mark: char) -> Option<i128> {
    if let Ok(whole) = text.parse::<i64>() {
        return Some(i128::from(whole) * BILLION);
    }
    if let Some(positive) = text.strip_prefix('-') {
        return unsigned(positive, decimal_mark).map(|value| -value);
    }
    unsigned(text.strip_prefix('+').unwrap_or(text), decimal_mark)
}

fn unsigned(text: &str, decimal_mark: char) -> Option<i128> {
    let (digits, exponent) = match text.split_once(['e', 'E']) {
        Some((digits, exponent)) => (digits, exponent.parse::<i8>().ok()?),
        None => (text, 0),
    };
    let (whole, fraction) = digits.split_once(decimal_mark).unwrap_or((digits, ""));
    let mut value = if whole.is_empty() && !fraction.is_empty() {
        0
    } else {
        grouped(whole)?
    };
    for digit in fraction.chars() {
        value = value
            .checked_mul(10)?
            .checked_add(digit.to_digit(10)?.into())?;
    }
    let shift = 9 + i32::from(exponent) - i32::try_from(fraction.len()).ok()?;
    let scale = 10_i128.checked_pow(shift.unsigned_abs())?;
    // Rounding undoes what floating point does to a time: 0.29999999999999999 is 0.3.
    if shift < 0 {
        Some(value.checked_add(scale / 2)? / scale)
    } else {
        value.checked_mul(scale)
    }
}

/// Digits, with or without a mark between the thousands.
fn grouped(text: &str) -> Option<i128> {
    let mut groups = text.split([',', '.', '\'', '’', '_', ' ', '\u{a0}', '\u{202f}']);
    let digits = |group: &str| {
        group
            .parse::<u64>()
            .ok()
            .filter(|_| !group.starts_with('+'))
    };
    let first = groups.next()?;
    let may_lead = first.len() <= 3 && !first.starts_with('0');
    groups.try_fold(i128::from(digits(first)?), |value, group| {
        let thousands = digits(group).filter(|_| may_lead && group.len() == 3)?;
        value.checked_mul(1000)?.checked_add(thousands.into())
    })
}

/// A whole number that is not negative: `1200`, `1,200`, `1200.0` or `1.2e3`.
///
/// `1.200` is one only where `points_group` thousands. Elsewhere it may be either, and is refused.
pub(super) fn whole(text: &str, points_group: bool) -> Option<u64> {
    if let Ok(plain) = text.parse() {
        return Some(plain);
    }
    if let Some(grouped) = grouped(text) {
        return u64::try_from(grouped)
            .ok()
            .filter(|_| points_group || !text.contains('.'));
    }
    let value = billionths(text, '.').or_else(|| billionths(text, ','))?;
    u64::try_from(value / BILLION)
        .ok()
        .filter(|_| value % BILLION == 0)
}
