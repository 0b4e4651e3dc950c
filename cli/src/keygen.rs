//! `driftgate keygen`.

use driftgate::Secret;

use crate::{Outcome, output};

pub fn run() -> anyhow::Result<Outcome> {
    output::print(Secret::generate().expose())?;
    Ok(Outcome::Fine)
}
