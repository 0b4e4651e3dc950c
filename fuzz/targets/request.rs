//! A client's own text in a forwarded header never changes who it is, and no path escapes its
//! normal form.
#![no_main]
#![allow(dead_code, reason = "the modules have more than their parsers")]

#[path = "../../node/src/http/address.rs"]
mod address;
#[path = "../../node/src/http/path.rs"]
mod path;

use std::net::IpAddr;

use driftgate_fuzz::seed;
use http::{HeaderMap, HeaderName, HeaderValue};

/// The fields of the library's type that `address` reads.
struct HttpConfig {
    trusted_proxies: Vec<ipnet::IpNet>,
    forwarded_header: HeaderName,
}

const SEEDS: [&str; 5] = [
    "192.0.2.1, [2001:db8::1]:80, ::ffff:10.0.0.2, 10.0.0.3:8080",
    "for=192.0.2.1;proto=https, For=\"[2001:db8::1]:4711\";by=\"a\\\",b\", for=10.0.0.2",
    "for=unknown, for=_hidden",
    "/a/./b/../%2e%2E/c;v=1\\d%2Fe//?x=%ff#y",
    "http://example.org/search?q=1",
];

fn client(header: &'static str, line: &[u8]) -> Option<IpAddr> {
    let config = HttpConfig {
        trusted_proxies: vec!["10.0.0.0/8".parse().unwrap()],
        forwarded_header: HeaderName::from_static(header),
    };
    let line = HeaderValue::from_bytes(line).ok()?;
    let headers = HeaderMap::from_iter([(config.forwarded_header.clone(), line)]);
    Some(config.client_address([10, 0, 0, 1].into(), &headers))
}

libfuzzer_sys::fuzz_target!(init: seed(SEEDS), |input: &[u8]| {
    for (header, appended) in [
        ("x-forwarded-for", ", 203.0.113.9"),
        ("forwarded", ", for=\"203.0.113.9:1\";proto=https"),
    ] {
        if let Some(claimed) = client(header, input) {
            assert!(address::could_be_key(&address::key(claimed)));
            let seen = client(header, &[input, appended.as_bytes()].concat());
            assert_eq!(seen, Some([203, 0, 113, 9].into()));
        }
    }
    if let Ok(target) = str::from_utf8(input) {
        let (path, _) = path::split_target(target);
        let (normal, literal) = (path::normal(path), path::literal(path));
        assert!(normal.iter().all(|name| !matches!(&**name, "" | "." | "..")));
        let mut plain = path::Segments::new();
        assert!(!path::split_plain(target, &mut plain) || (plain == normal && plain == literal));
    }
});
