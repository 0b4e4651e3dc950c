//! The wire codec: a version byte, then bincode.

mod message;

use bincode::config::{Config, standard};
use serde::{Deserialize, Serialize};

pub(crate) use message::*;

use crate::amount::{Amount, Part};
use crate::table::Slice;

/// The version of the protocol that this build speaks.
pub const WIRE_VERSION: u8 = 3;

/// The largest frame, in bytes.
pub const MAX_FRAME: usize = 1 << 20;

/// A frame that cannot be used. The node carries on without it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    /// The peer runs a release that speaks another version.
    #[error(
        "the peer speaks wire version {0} and this node speaks {WIRE_VERSION}: run releases that speak the same"
    )]
    UnknownVersion(u8),
    /// The frame is over [`MAX_FRAME`].
    #[error("a frame of {0} bytes is over the limit of {MAX_FRAME}")]
    TooLarge(usize),
    /// The bytes are not a frame.
    #[error("a malformed frame: {0}")]
    Malformed(String),
}

fn config() -> impl Config {
    // The limit counts what is decoded, not the bytes that it is decoded from.
    standard().with_limit::<{ 16 * MAX_FRAME }>()
}

fn encode_into(value: &impl Serialize, mut bytes: Vec<u8>) -> Vec<u8> {
    bincode::serde::encode_into_std_write(value, &mut bytes, config())
        .expect("writing to memory cannot fail");
    bytes
}

fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, WireError> {
    match bincode::serde::borrow_decode_from_slice(bytes, config()) {
        Ok((value, read)) if read == bytes.len() => Ok(value),
        Ok((_, read)) => Err(WireError::Malformed(format!(
            "{} bytes follow its end",
            bytes.len() - read
        ))),
        Err(error) => Err(WireError::Malformed(error.to_string())),
    }
}

impl<'a> Frame<'a> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let parcels: usize = self
            .parcels
            .iter()
            .map(|parcel| parcel.contents.len() + 8)
            .sum();
        let mut bytes = Vec::with_capacity(48 + parcels + 48 * self.messages.len());
        bytes.push(WIRE_VERSION);
        encode_into(self, bytes)
    }

    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self, WireError> {
        let frame: Self = match bytes {
            _ if bytes.len() > MAX_FRAME => return Err(WireError::TooLarge(bytes.len())),
            [WIRE_VERSION, rest @ ..] => decode(rest)?,
            [version, ..] => return Err(WireError::UnknownVersion(*version)),
            [] => return Err(WireError::Malformed("it is empty".to_owned())),
        };
        in_range(
            frame.header.first_kept < u64::MAX / 2
                && frame.messages.iter().all(Message::is_in_range),
        )?;
        Ok(frame)
    }
}

impl<'a> Contents<'a> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        encode_into(self, Vec::with_capacity(128))
    }

    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self, WireError> {
        let contents = decode(bytes)?;
        in_range(match &contents {
            Self::Bulletins(_, bulletins) => bulletins.iter().all(Bulletin::is_in_range),
            Self::Reports(reports) => reports.iter().all(Report::is_in_range),
            Self::Reset(..) => true,
        })?;
        Ok(contents)
    }
}

impl Bulletin<'_> {
    /// A relay must be able to fit it in a frame.
    fn is_in_range(&self) -> bool {
        self.number < u64::MAX / 2 && self.deltas.len() <= 2 * crate::peers::PARCEL_BYTES
    }
}

impl<'a> Delta<'a> {
    pub(crate) fn append_to(&self, bytes: &mut Vec<u8>) {
        *bytes = encode_into(self, std::mem::take(bytes));
    }

    /// Takes the first delta off `bytes`.
    pub(crate) fn take_from(bytes: &mut &'a [u8]) -> Result<Self, WireError> {
        let (delta, read) = bincode::serde::borrow_decode_from_slice(bytes, config())
            .map_err(|error| WireError::Malformed(error.to_string()))?;
        *bytes = &bytes[read..];
        Ok(delta)
    }
}

fn in_range(holds: bool) -> Result<(), WireError> {
    if holds {
        Ok(())
    } else {
        Err(WireError::Malformed("a number is out of range".to_owned()))
    }
}

fn is_amount(amount: Amount) -> bool {
    (Amount::ZERO..=Amount::MOST).contains(&amount)
}

fn is_part(part: Part) -> bool {
    (Part::ZERO..=Part::WHOLE).contains(&part)
}

fn is_slice(slice: Slice) -> bool {
    is_amount(slice.room) && is_part(slice.rate)
}

impl Report {
    fn is_in_range(&self) -> bool {
        is_slice(self.kept) && is_amount(self.returned)
    }
}

impl Message {
    fn is_in_range(&self) -> bool {
        match self {
            Self::Ask(ask) => {
                is_slice(ask.want)
                    && match ask.need {
                        Need::Now { lacking } => is_amount(lacking),
                        Need::Soon => true,
                        Need::Level { fill } => is_part(fill),
                    }
            }
            Self::Renew { report, .. } => report.is_in_range(),
            Self::Grant(grant) => is_slice(grant.slice) && is_part(grant.spare_rate),
            Self::Hello(hello) => hello.vote.epoch.max(hello.bulletins.floor) < u64::MAX / 2,
            Self::Census(news) => news
                .records
                .iter()
                .all(|record| record.version < u64::MAX - (1 << 32)),
            _ => true,
        }
    }

    /// About how many bytes it encodes to, and never far fewer.
    pub(crate) fn size_hint(&self) -> usize {
        match self {
            Self::Ask(Ask { key, .. })
            | Self::Renew {
                report: Report { key, .. },
                ..
            } => 56 + key.len(),
            Self::Census(_) | Self::Page(_) => MAX_FRAME,
            Self::Missing(numbers) => 8 + 9 * numbers.len(),
            _ => 48,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::NodeId;
    use crate::peers::PARCEL_BYTES;
    use crate::policy::PolicyTag;

    #[test]
    fn a_bulletin_that_could_not_be_counted_or_relayed_is_refused() {
        let decodes = |number, bytes| {
            let bulletin = Bulletin {
                origin: NodeId(1),
                incarnation: 1,
                number,
                age: Millis(0),
                urgent: false,
                policy: PolicyTag(1),
                deltas: &vec![0; bytes],
            };
            Contents::decode(&Contents::Bulletins(Hop::Up, vec![bulletin]).encode()).is_ok()
        };
        assert!(decodes(7, PARCEL_BYTES));
        assert!(!decodes(u64::MAX, 0));
        assert!(!decodes(7, 3 * PARCEL_BYTES));
        assert!(Delta::take_from(&mut &[200u8, 1][..]).is_err());
    }
}
