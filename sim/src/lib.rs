//! A deterministic simulator and tuner for Driftgate clusters.

pub mod check;

pub mod trace;
