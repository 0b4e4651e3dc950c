//! Stamps: one tier's signed word to the next that a request has been paid for.
//!
//! A stamp is the URL-safe base64 of
//!
//! ```text
//! version (1) | hop (1) | expiry in Unix ms (8) | nonce (16) | (account (16) | cost (8))* | HMAC (32)
//! ```
//!
//! An account is a digest of the nonce, a policy and a key. The HMAC also covers the request's
//! method, path and query, which are not carried.

use std::time::{Duration, Instant, SystemTime};

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::{HeaderName, HeaderValue};

use super::digest::{Digest, digest};
use super::recent::Recent;

/// The request header that carries a stamp from one tier to the next.
pub const STAMP_HEADER: HeaderName = HeaderName::from_static("driftgate-stamp");

const VERSION: u8 = 1;
const TAG_LEN: usize = 32;
/// The tiers after the first that a stamp is good for.
const MAX_HOPS: u8 = 4;
/// Policies past this many are left off the stamp, and so are charged again.
const MAX_ACCOUNTS: usize = 32;
const MAX_TEXT_LEN: usize = 2048;

/// What has been paid for one request.
pub(super) struct Stamp {
    /// The request's digest.
    request: Digest,
    hop: u8,
    expiry: u64,
    nonce: Digest,
    paid: Vec<(Digest, u64)>,
}

impl Stamp {
    /// How many tokens an earlier tier has taken from this key, if it charged it at all.
    pub(super) fn paid(&self, policy: &str, key: &str) -> Option<u64> {
        let account = self.account(policy, key);
        let entry = self.paid.iter().find(|(other, _)| *other == account);
        entry.map(|&(_, cost)| cost)
    }

    /// Records that `cost` tokens have now been taken from this key in all.
    pub(super) fn record(&mut self, policy: &str, key: &str, cost: u64) {
        let account = self.account(policy, key);
        self.paid.retain(|(other, _)| *other != account);
        if self.paid.len() < MAX_ACCOUNTS {
            self.paid.push((account, cost));
        }
    }

    fn account(&self, policy: &str, key: &str) -> Digest {
        digest(&[&self.nonce, policy.as_bytes(), key.as_bytes()])
    }
}

/// Signs and checks stamps.
pub(super) struct Stamper {
    /// The first signs; any verifies, so that the secret can be rotated.
    keys: Vec<hmac::Key>,
    ttl: Duration,
}

impl Stamper {
    /// `None` if there is no key.
    pub(super) fn new(keys: &[[u8; 32]], ttl: Duration) -> Option<Self> {
        let key = |key: &[u8; 32]| hmac::Key::new(hmac::HMAC_SHA256, key);
        let keys: Vec<_> = keys.iter().map(key).collect();
        (!keys.is_empty()).then_some(Self { keys, ttl })
    }

    /// A stamp for a request that nothing has been paid for.
    pub(super) fn blank(&self, request: Digest, now: SystemTime) -> Stamp {
        Stamp {
            request,
            hop: 0,
            expiry: unix_millis(now + self.ttl),
            // It has to be unique, not secret.
            nonce: fastrand::u128(..).to_le_bytes(),
            paid: Vec::new(),
        }
    }

    /// The stamp's text for the next tier. Passing a stamp on never extends its life.
    pub(super) fn sign(&self, stamp: &Stamp) -> HeaderValue {
        let mut bytes = vec![VERSION, stamp.hop + 1];
        bytes.extend(stamp.expiry.to_be_bytes());
        bytes.extend(stamp.nonce);
        for (account, cost) in &stamp.paid {
            bytes.extend(account);
            bytes.extend(cost.to_be_bytes());
        }
        let tag = hmac::sign(&self.keys[0], &[&stamp.request, &bytes[..]].concat());
        bytes.extend(tag.as_ref());
        let mut text =
            HeaderValue::try_from(URL_SAFE_NO_PAD.encode(bytes)).expect("base64 is text");
        text.set_sensitive(true);
        text
    }

    /// Reads a stamp, if it is genuine, is for this request, is in date and has not been here.
    ///
    /// `seen` holds the highest hop at which each nonce has been accepted. Two tiers can share a
    /// node, so a nonce may come again, but only after it has been passed on.
    pub(super) fn accept(
        &self,
        text: &[u8],
        request: Digest,
        now: SystemTime,
        seen: &Recent<u8>,
    ) -> Option<Stamp> {
        let stamp = self.verify(text, request)?;
        // The issuer's clock may be ahead of this one, by up to another `ttl`.
        let life = self.ttl * 2;
        if !(unix_millis(now)..=unix_millis(now + life)).contains(&stamp.expiry) {
            return None;
        }
        let is_new = seen.update(stamp.nonce, Instant::now(), life, |highest| {
            let is_new = *highest < Some(stamp.hop);
            *highest = Some(stamp.hop).max(*highest);
            is_new
        });
        is_new.then_some(stamp)
    }

    fn verify(&self, text: &[u8], request: Digest) -> Option<Stamp> {
        if text.len() > MAX_TEXT_LEN {
            return None;
        }
        let bytes = URL_SAFE_NO_PAD.decode(text).ok()?;
        let (body, tag) = bytes.split_last_chunk::<TAG_LEN>()?;
        let signed = [&request, body].concat();
        let mut keys = self.keys.iter();
        keys.find(|key| hmac::verify(key, &signed, tag).is_ok())?;

        let (&[VERSION, hop @ ..=MAX_HOPS], rest) = body.split_first_chunk()? else {
            return None;
        };
        let (&expiry, rest) = rest.split_first_chunk()?;
        let (&nonce, rest) = rest.split_first_chunk()?;
        let entry = |entry: &[u8]| {
            let (&account, cost) = entry.split_first_chunk()?;
            Some((account, u64::from_be_bytes(cost.try_into().ok()?)))
        };
        Some(Stamp {
            request,
            hop,
            expiry: u64::from_be_bytes(expiry),
            nonce,
            paid: rest.chunks(24).map(entry).collect::<Option<_>>()?,
        })
    }
}

fn unix_millis(time: SystemTime) -> u64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH);
    since.map_or(0, |since| since.as_millis() as u64)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::http::tests::seeded;

    const REQUEST: Digest = [7; 16];
    const TTL: Duration = Duration::from_secs(5);

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000 + seconds)
    }

    fn stamper(keys: &[[u8; 32]]) -> Stamper {
        Stamper::new(keys, TTL).unwrap()
    }

    fn issued() -> HeaderValue {
        let stamper = stamper(&[[1; 32]]);
        let mut stamp = stamper.blank(REQUEST, at(100));
        stamp.record("a", "b:c", 3);
        stamper.sign(&stamp)
    }

    fn accept(text: &[u8], request: Digest, now: SystemTime) -> Option<Stamp> {
        stamper(&[[2; 32], [1; 32]]).accept(text, request, now, &Recent::default())
    }

    #[test]
    fn a_stamp_pays_for_its_own_policy_key_and_request() {
        let stamp = accept(issued().as_bytes(), REQUEST, at(101)).unwrap();
        assert_eq!(stamp.paid("a", "b:c"), Some(3));
        assert_eq!(stamp.paid("a:b", "c"), None);
        assert_eq!(stamp.paid("a", "other"), None);
        assert!(accept(issued().as_bytes(), [8; 16], at(101)).is_none());
    }

    #[test]
    fn a_stamp_is_void_out_of_date_or_under_another_secret() {
        let text = issued();
        assert!(accept(text.as_bytes(), REQUEST, at(106)).is_none());
        assert!(accept(text.as_bytes(), REQUEST, at(90)).is_none());
        assert!(
            stamper(&[[3; 32]])
                .verify(text.as_bytes(), REQUEST)
                .is_none()
        );
    }

    #[test]
    fn a_stamp_is_good_once_a_hop_and_for_few_hops() {
        let (stamper, seen) = (stamper(&[[1; 32]]), Recent::default());
        let accept = |text: &HeaderValue| stamper.accept(text.as_bytes(), REQUEST, at(101), &seen);
        let mut text = issued();
        for _ in 0..MAX_HOPS {
            let stamp = accept(&text).unwrap();
            assert!(accept(&text).is_none());
            text = stamper.sign(&stamp);
        }
        assert!(accept(&text).is_none());
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn any_change_voids_a_stamp(at_byte: prop::sample::Index, flip in 1..=255u8, cut: bool) {
            let mut text = issued().as_bytes().to_vec();
            let index = at_byte.index(text.len());
            if cut {
                text.truncate(index);
            } else {
                text[index] ^= flip;
            }
            prop_assert!(accept(&text, REQUEST, at(101)).is_none());
        }

        #[test]
        fn a_signed_body_of_the_wrong_shape_is_refused(mut body: Vec<u8>) {
            let stamper = stamper(&[[1; 32]]);
            body.splice(..0, [VERSION, 1]);
            let well_shaped = body.len() >= 26 && (body.len() - 26) % 24 == 0;
            let tag = hmac::sign(&stamper.keys[0], &[&REQUEST, &body[..]].concat());
            body.extend(tag.as_ref());
            let read = stamper.verify(URL_SAFE_NO_PAD.encode(body).as_bytes(), REQUEST);
            prop_assert_eq!(read.is_some(), well_shaped);
        }
    }
}
