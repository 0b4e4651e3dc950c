//! Who is in the cluster, and who holds what.

mod census;
mod deal;
mod roster;

pub(crate) use census::{Catalog, Census, Record};
pub(crate) use deal::{Deal, Seat};
pub(crate) use roster::{Agreement, Roster};
