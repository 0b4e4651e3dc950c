//! Durations and percentages as people type them.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use serde::de;

/// Text that is not the value it should be.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct ParseError {
    text: String,
    expected: &'static str,
}

impl ParseError {
    pub(crate) fn new(text: &str, expected: &'static str) -> Self {
        let text = text.chars().take(64).collect();
        Self { text, expected }
    }
}

/// The longest duration that any setting takes: ten years.
pub const MAX_DURATION: Duration = Duration::from_secs(10 * 366 * 86_400);

/// Reads a duration such as `300ms`, `1.5 s` or `1h 30min`, in either letter case.
pub fn parse_duration(text: &str) -> Result<Duration, ParseError> {
    humantime::parse_duration(&text.trim().to_lowercase())
        .ok()
        .filter(|span| *span <= MAX_DURATION)
        .ok_or_else(|| ParseError::new(text, Span::EXPECTED))
}

/// Reads a whole number, with or without `_`, `,` or a space between groups of three digits.
pub(crate) fn parse_count(text: &str) -> Option<u64> {
    let mut groups = text.trim().split([',', '_', ' ']);
    let mut digits = groups.next()?.to_owned();
    for group in groups {
        (group.len() == 3).then(|| digits.push_str(group))?;
    }
    digits.parse().ok()
}

/// A value that is stored as the text that people type.
pub(crate) trait Typed: FromStr<Err = ParseError> {
    const EXPECTED: &'static str;
}

/// Reads a [`Typed`] value from a string, or from a number as if it had been quoted.
pub(crate) struct TextVisitor<T>(pub(crate) PhantomData<T>);

impl<T: Typed> de::Visitor<'_> for TextVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(T::EXPECTED)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

/// Implements serde for a type through its `FromStr` and `Display`.
macro_rules! typed {
    ($name:ty, $expected:literal) => {
        impl $crate::text::Typed for $name {
            const EXPECTED: &'static str = $expected;
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                from.deserialize_any($crate::text::TextVisitor(std::marker::PhantomData))
            }
        }
    };
}
pub(crate) use typed;

/// Implements text and serde for an enum of keywords, read in either case and with `_` for `-`.
macro_rules! keywords {
    ($name:ty, $expected:literal, $($variant:ident = $word:literal),+) => {
        $crate::text::typed!($name, $expected);

        impl std::str::FromStr for $name {
            type Err = $crate::text::ParseError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text.trim().to_lowercase().replace(['_', ' '], "-").as_str() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err($crate::text::ParseError::new(text, $expected)),
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $word,)+
                })
            }
        }
    };
}
pub(crate) use keywords;

/// A duration in a file, such as `"300ms"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span(pub Duration);

typed!(
    Span,
    "a duration with a unit, such as \"300ms\", \"10s\" or \"15min\", of at most 10 years"
);

impl FromStr for Span {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse_duration(text).map(Self)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&humantime::format_duration(self.0).to_string())
    }
}

impl From<Duration> for Span {
    fn from(span: Duration) -> Self {
        Self(span)
    }
}

/// A percentage in a file, such as `"10%"` or `"-0.5%"`, exact to one part in a billion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Percent {
    billionths: i64,
}

typed!(Percent, "a percentage such as \"10%\" or \"0.5%\"");

impl Percent {
    const WHOLE: i64 = 1_000_000_000;

    /// The percentage for a fraction: `0.1` is 10%.
    pub fn from_fraction(fraction: f64) -> Self {
        let billionths = (fraction * Self::WHOLE as f64).round() as i64;
        Self { billionths }
    }

    /// The percentage as a fraction: 10% is `0.1`.
    pub fn fraction(self) -> f64 {
        self.billionths as f64 / Self::WHOLE as f64
    }

    /// This percentage of `whole`, rounded towards zero.
    pub(crate) fn of(self, whole: i64) -> i128 {
        i128::from(whole) * i128::from(self.billionths) / i128::from(Self::WHOLE)
    }
}

impl FromStr for Percent {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let number = match text.trim() {
            "0" => Some("0"),
            other => other.strip_suffix('%'),
        };
        number
            .and_then(|number| number.trim().parse::<f64>().ok())
            .filter(|number| number.abs() <= 1e9)
            .map(|number| Self::from_fraction(number / 100.0))
            .ok_or_else(|| ParseError::new(text, Self::EXPECTED))
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}%", self.billionths as f64 / 1e7))
    }
}
