//! Support for benchmarks of Driftgate beside its peers.
