//! The units in which limits are dealt and lent.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Neg, Sub, SubAssign};

use serde::{Deserialize, Serialize};

/// How finely a token, or a key's rate, is divided. Every count up to 16 divides it, so that a
/// limit dealt to a handful of holders loses nothing to rounding.
pub(crate) const PARTS: i64 = 720_720;

macro_rules! quantity {
    ($(#[$doc:meta])* $name:ident($raw:ty)) => {
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize,
            Deserialize,
        )]
        pub(crate) struct $name(pub(crate) $raw);

        impl $name {
            pub(crate) const ZERO: Self = Self(0);
        }

        impl Add for $name {
            type Output = Self;
            #[inline]
            fn add(self, other: Self) -> Self {
                Self(self.0 + other.0)
            }
        }

        impl Sub for $name {
            type Output = Self;
            #[inline]
            fn sub(self, other: Self) -> Self {
                Self(self.0 - other.0)
            }
        }

        impl Neg for $name {
            type Output = Self;
            #[inline]
            fn neg(self) -> Self {
                Self(-self.0)
            }
        }

        impl AddAssign for $name {
            #[inline]
            fn add_assign(&mut self, other: Self) {
                self.0 += other.0;
            }
        }

        impl SubAssign for $name {
            #[inline]
            fn sub_assign(&mut self, other: Self) {
                self.0 -= other.0;
            }
        }

        impl Sum for $name {
            fn sum<I: Iterator<Item = Self>>(items: I) -> Self {
                items.fold(Self::ZERO, Add::add)
            }
        }
    };
}

quantity! {
    /// Tokens, in [`PARTS`] to the token. It means the same under every version of a policy, so
    /// loans are made in it.
    Amount(i64)
}

quantity! {
    /// A fraction of a key's room or rate, in [`PARTS`] to the whole.
    Part(i32)
}

quantity! {
    /// Tokens in the unit of one quota, chosen so that one [`Part`] of its rate refills a whole
    /// number of grains in a nanosecond. That keeps all bucket arithmetic exact.
    Grains(i128)
}

impl Amount {
    /// One token.
    pub(crate) const TOKEN: Self = Self(PARTS);
    /// More than any bucket holds, and small enough that a few of them add without overflow.
    pub(crate) const MOST: Self = Self(i64::MAX / 4);

    pub(crate) fn whole(tokens: u64) -> Self {
        Self::from_wide(i128::from(tokens) * i128::from(PARTS))
    }

    pub(crate) fn from_wide(parts: i128) -> Self {
        let most = i128::from(Self::MOST.0);
        Self(parts.clamp(-most, most) as i64)
    }

    /// For heuristics only: the bound never rests on a float.
    pub(crate) fn about(tokens: f64) -> Self {
        Self(((tokens * PARTS as f64) as i64).clamp(-Self::MOST.0, Self::MOST.0))
    }

    pub(crate) fn tokens(self) -> f64 {
        self.0 as f64 / PARTS as f64
    }
}

impl Part {
    pub(crate) const WHOLE: Self = Self(PARTS as i32);

    /// One of `count` equal parts, rounded down.
    pub(crate) fn one_of(count: usize) -> Self {
        Self((PARTS / count.max(1) as i64) as i32)
    }

    /// For heuristics only.
    pub(crate) fn about(fraction: f64) -> Self {
        Self((fraction.clamp(0.0, 1.0) * PARTS as f64) as i32)
    }

    pub(crate) fn fraction(self) -> f64 {
        f64::from(self.0) / PARTS as f64
    }
}
