//! The bytes of a state file.
//!
//! ```text
//! "driftgate state 1\n"
//! the keys, one after another, in bincode
//! when they were saved: Unix milliseconds, 8 bytes, big-endian
//! SHA-256 of everything above
//! ```

use std::{
    io::{self, Write},
    time::Duration,
};

use aws_lc_rs::digest::{Context, SHA256, SHA256_OUTPUT_LEN, digest};
use bincode::config::{Configuration, Limit, LittleEndian, Varint, standard};
use driftgate_crdt::SavedKey;

const MAGIC: &str = "driftgate state ";
const VERSION: &str = "1";

/// The most memory that one key may claim while it is decoded.
const KEY_LIMIT: usize = 1 << 20;
const CODEC: Configuration<LittleEndian, Varint, Limit<KEY_LIMIT>> = standard().with_limit();

/// Why bytes are not a state file that this release can read.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Damage {
    #[error("it does not begin like a state file")]
    Header,
    #[error("it has format version {0:?}, and this release reads version {VERSION}")]
    Version(String),
    #[error("its checksum is wrong, so it was cut short or changed")]
    Checksum,
    #[error("a key in it is malformed")]
    Key,
}

/// Writes a file a part at a time, so that the table is never copied whole.
pub(super) struct Writer<W> {
    out: W,
    checksum: Context,
}

impl<W: Write> Writer<W> {
    pub(super) fn new(out: W) -> io::Result<Self> {
        let checksum = Context::new(&SHA256);
        let mut writer = Self { out, checksum };
        writer.write(format!("{MAGIC}{VERSION}\n").as_bytes())?;
        Ok(writer)
    }

    pub(super) fn keys(&mut self, keys: &[SavedKey]) -> io::Result<()> {
        let mut bytes = Vec::new();
        for key in keys {
            bincode::serde::encode_into_std_write(key, &mut bytes, CODEC)
                .map_err(io::Error::other)?;
        }
        self.write(&bytes)
    }

    pub(super) fn finish(mut self, saved_at: Duration) -> io::Result<W> {
        self.write(&(saved_at.as_millis() as u64).to_be_bytes())?;
        self.out.write_all(self.checksum.finish().as_ref())?;
        Ok(self.out)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.checksum.update(bytes);
        self.out.write_all(bytes)
    }
}

/// Checks a file, and returns when it was saved and its keys.
pub(super) fn read(
    bytes: &[u8],
) -> Result<(Duration, impl Iterator<Item = Result<SavedKey, Damage>>), Damage> {
    let rest = bytes.strip_prefix(MAGIC.as_bytes()).ok_or(Damage::Header)?;
    let end = rest.iter().take(16).position(|&byte| byte == b'\n');
    let (version, rest) = rest.split_at(end.ok_or(Damage::Header)? + 1);
    let version = String::from_utf8_lossy(version.trim_ascii());
    if version != VERSION {
        return Err(Damage::Version(version.into_owned()));
    }
    let (rest, checksum) =
        (rest.split_last_chunk::<SHA256_OUTPUT_LEN>()).ok_or(Damage::Checksum)?;
    if digest(&SHA256, &bytes[..bytes.len() - checksum.len()]).as_ref() != checksum {
        return Err(Damage::Checksum);
    }
    let (mut rest, saved_at) = rest.split_last_chunk().ok_or(Damage::Checksum)?;
    let keys = std::iter::from_fn(move || {
        let bytes = Some(std::mem::take(&mut rest)).filter(|bytes| !bytes.is_empty())?;
        let decoded = bincode::serde::decode_from_slice(bytes, CODEC);
        Some(decoded.map_err(|_| Damage::Key).map(|(key, length)| {
            rest = &bytes[length..];
            key
        }))
    });
    Ok((Duration::from_millis(u64::from_be_bytes(*saved_at)), keys))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    const FIXTURE: &[u8] = include_bytes!("../../tests/fixtures/version-1.state");

    #[test]
    fn any_changed_byte_and_any_cut_is_noticed() {
        assert!(read(FIXTURE).unwrap().1.all(|key| key.is_ok()));
        for at in 0..FIXTURE.len() {
            let mut changed = FIXTURE.to_vec();
            changed[at] ^= 1;
            assert!(read(&changed).is_err(), "byte {at}");
            assert!(read(&FIXTURE[..at]).is_err(), "cut at {at}");
        }
    }

    #[test]
    fn another_version_is_named() {
        let damage = read(b"driftgate state 2\nanything").err();
        assert_eq!(damage, Some(Damage::Version("2".into())));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn nonsense_under_a_right_checksum_ends_at_its_first_error(body in vec(any::<u8>(), 0..200)) {
            let mut writer = Writer::new(Vec::new()).unwrap();
            writer.write(&body).unwrap();
            let file = writer.finish(Duration::ZERO).unwrap();
            let errors = read(&file).unwrap().1.filter(Result::is_err).count();
            prop_assert!(errors <= 1);
        }
    }
}
