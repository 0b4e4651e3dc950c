//! Every random draw of a run comes from its seed.

use rand::SeedableRng;
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub(crate) type Rng = rand_pcg::Pcg64Mcg;

/// A generator for one purpose, so that a change to one part of a scenario leaves the draws of
/// the others as they were.
pub(crate) fn rng(seed: u64, purpose: &str, index: usize) -> Rng {
    let purpose = xxh3_64_with_seed(purpose.as_bytes(), index as u64);
    Rng::seed_from_u64(xxh3_64_with_seed(&seed.to_le_bytes(), purpose))
}
