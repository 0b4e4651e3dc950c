//! Header values that cost no allocation and no reference count.

use std::collections::BTreeSet;

use http::HeaderValue;
use parking_lot::Mutex;

/// The numbers below this are cut from one static string.
const SMALL: usize = 10_000;

/// The most strings that are kept for the life of the process.
const MAX_INTERNED: usize = 16_384;

static DIGITS: [u8; 4 * SMALL] = {
    let mut digits = [b'0'; 4 * SMALL];
    let mut number = 0;
    while number < SMALL {
        digits[4 * number] += (number / 1000) as u8;
        digits[4 * number + 1] += (number / 100 % 10) as u8;
        digits[4 * number + 2] += (number / 10 % 10) as u8;
        digits[4 * number + 3] += (number % 10) as u8;
        number += 1;
    }
    digits
};

static NUMBERS: &str = match str::from_utf8(&DIGITS) {
    Ok(text) => text,
    Err(_) => unreachable!(),
};

#[inline]
pub(super) fn number(value: u64) -> HeaderValue {
    if value >= SMALL as u64 {
        return value.into();
    }
    let end = 4 * (value as usize + 1);
    HeaderValue::from_static(&NUMBERS[end - digits(value)..end])
}

#[inline]
pub(super) fn digits(value: u64) -> usize {
    1 + value.checked_ilog10().unwrap_or(0) as usize
}

/// Text for values whose clones share nothing that is written to, so that cores do not contend
/// for it. Equal text is kept once, so reloads do not add up.
pub(super) fn interned(text: &str) -> Option<&'static str> {
    static KEPT: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut kept = KEPT.lock();
    if !kept.contains(text) && kept.len() < MAX_INTERNED {
        kept.insert(text.to_owned().leak());
    }
    kept.get(text).copied()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_number_is_its_usual_spelling() {
        for value in (0..10_050).chain([u64::MAX]) {
            assert_eq!(super::number(value), value.to_string());
        }
    }
}
