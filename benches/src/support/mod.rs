//! What the sections share: clusters, peers, keys, clocks and tables.

pub mod allocations;
pub mod child;
pub mod cluster;
pub mod host;
pub mod keys;
pub mod peers;
pub mod table;
pub mod timing;
