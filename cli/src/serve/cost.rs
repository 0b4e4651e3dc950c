//! A number of tokens in a request's body.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, Unexpected, Visitor};

/// A whole number. It may be written `3.0`, as languages that compute in floating point do.
#[derive(Clone, Copy)]
pub struct Cost(pub u64);

impl<'de> Deserialize<'de> for Cost {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_u64(Whole)
    }
}

struct Whole;

impl Visitor<'_> for Whole {
    type Value = Cost;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a whole number from 0 up")
    }

    fn visit_u64<E: de::Error>(self, cost: u64) -> Result<Cost, E> {
        Ok(Cost(cost))
    }

    fn visit_f64<E: de::Error>(self, cost: f64) -> Result<Cost, E> {
        if cost >= 0.0 && cost.fract() == 0.0 {
            Ok(Cost(cost as u64))
        } else {
            Err(E::invalid_value(Unexpected::Float(cost), &self))
        }
    }
}
