//! The Driftgate protocol as a sans-IO state machine.
