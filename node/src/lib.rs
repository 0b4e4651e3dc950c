//! A peer-to-peer rate limiter with a bounded overshoot and no central store.
