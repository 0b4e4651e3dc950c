//! No text passes for a stamp without its signature, and any signed bytes are safe to read.
#![no_main]
#![allow(dead_code, reason = "the modules have more than their parsers")]

#[path = "../../node/src/http/digest.rs"]
mod digest;
#[path = "../../node/src/http/recent.rs"]
mod recent;
#[path = "../../node/src/http/stamp.rs"]
mod stamp;

use std::time::{Duration, SystemTime};

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use driftgate_fuzz::seed;
use recent::Recent;
use stamp::Stamper;

const KEY: [u8; 32] = [1; 32];
const REQUEST: digest::Digest = [7; 16];
const NOW: SystemTime = SystemTime::UNIX_EPOCH;

fn stamper(key: [u8; 32]) -> Stamper {
    Stamper::new(&[key], Duration::from_secs(10)).unwrap()
}

/// Another cluster's stamp, and the part of it that is signed.
fn real_inputs() -> [Vec<u8>; 2] {
    let stranger = stamper([2; 32]);
    let mut stamp = stranger.blank(REQUEST, NOW);
    stamp.record("api", "alice", 3);
    let text = stranger.sign(&stamp).as_bytes().to_vec();
    let bytes = URL_SAFE_NO_PAD.decode(&text).unwrap();
    [text, bytes[..bytes.len() - 32].to_vec()]
}

libfuzzer_sys::fuzz_target!(init: seed(real_inputs()), |input: &[u8]| {
    let (stamper, seen) = (stamper(KEY), Recent::default());
    let accept = |text: &[u8]| stamper.accept(text, REQUEST, NOW, &seen);
    assert!(accept(input).is_none());

    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &KEY), &[&REQUEST, input].concat());
    let text = URL_SAFE_NO_PAD.encode([input, tag.as_ref()].concat());
    if let Some(stamp) = accept(text.as_bytes()) {
        assert!(accept(text.as_bytes()).is_none(), "a stamp was used twice");
        if let Some(next) = accept(stamper.sign(&stamp).as_bytes()) {
            assert_eq!(next.paid("api", "alice"), stamp.paid("api", "alice"));
        }
    }
});
