//! Support for tests of real Driftgate clusters.
