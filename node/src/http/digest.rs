//! Short names for tuples of text.

use aws_lc_rs::digest::{Context, SHA256};

/// Half of a SHA-256 hash: nobody can find other text that has a given one.
pub(super) type Digest = [u8; 16];

/// Each part is hashed with its length, so that text cannot move from one part to the next.
pub(super) fn digest(parts: &[&[u8]]) -> Digest {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_le_bytes());
        context.update(part);
    }
    let hash = context.finish();
    *hash.as_ref().first_chunk().expect("SHA-256 has 32 bytes")
}
