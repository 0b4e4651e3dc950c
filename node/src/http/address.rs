//! Who the client is.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use compact_str::{CompactString, format_compact};
use http::HeaderMap;
use http::header::FORWARDED;

use super::HttpConfig;

impl HttpConfig {
    /// The client's address: `peer`, unless that is a trusted proxy, and then the rightmost
    /// address in the forwarded header that is not one.
    #[inline]
    pub fn client_address(&self, peer: IpAddr, headers: &HeaderMap) -> IpAddr {
        let peer = peer.to_canonical();
        if self.trusts(peer) {
            self.forwarded_client(headers).unwrap_or(peer)
        } else {
            peer
        }
    }

    pub(super) fn trusts(&self, address: IpAddr) -> bool {
        let mut proxies = self.trusted_proxies.iter();
        proxies.any(|network| network.contains(&address))
    }

    /// The client that a trusted proxy names. The header is read from the right, where the proxies
    /// wrote, and never past an entry that is not theirs: the rest is the client's own text.
    pub(super) fn forwarded_client(&self, headers: &HeaderMap) -> Option<IpAddr> {
        let standard = self.forwarded_header == FORWARDED;
        let lines = headers.get_all(&self.forwarded_header).iter().rev();
        let mut client = None;
        for entry in lines.flat_map(|line| from_the_right(line.as_bytes(), b',')) {
            let node = if standard {
                for_parameter(entry)
            } else {
                Some(entry)
            };
            let Some(address) = node.and_then(parse_node) else {
                break;
            };
            client = Some(address);
            if !self.trusts(address) {
                break;
            }
        }
        client
    }
}

/// The items of a list, last first, trimmed. A separator inside a quoted string is text.
fn from_the_right(mut list: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let items = std::iter::from_fn(move || {
        if list.is_empty() {
            return None;
        }
        let mut quoted = false;
        let cut = (0..list.len()).rev().find(|&at| {
            if list[at] == b'"' {
                let escapes = list[..at].iter().rev().take_while(|&&byte| byte == b'\\');
                quoted ^= !quoted || escapes.count() % 2 == 0;
            }
            list[at] == separator && !quoted
        });
        let item = &list[cut.map_or(0, |at| at + 1)..];
        list = &list[..cut.unwrap_or(0)];
        Some(item.trim_ascii())
    });
    items.filter(|item| !item.is_empty())
}

/// The value of `for=` in one element of a `Forwarded` header (RFC 7239).
fn for_parameter(element: &[u8]) -> Option<&[u8]> {
    from_the_right(element, b';').find_map(|pair| {
        let (name, value) = pair.split_at_checked(4)?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    })
}

/// An address as proxies write it: perhaps quoted, in brackets or with a port.
fn parse_node(node: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(node).ok()?.trim_matches('"');
    let address = match text.strip_prefix('[') {
        Some(rest) => rest.split_once(']')?.0.parse().ok(),
        None => (text.parse().ok()).or_else(|| Some(text.parse::<SocketAddr>().ok()?.ip())),
    };
    address.map(|address: IpAddr| address.to_canonical())
}

/// The key of an address: `192.0.2.1`, or for IPv6 its network, `2001:db8:0:1::/64`.
#[inline]
pub(super) fn key(address: IpAddr) -> CompactString {
    match address.to_canonical() {
        // `Display` would take longer than the rest of the check.
        IpAddr::V4(address) => {
            // Built in a register from its end, since a load waits long for bytes stored one by one.
            let (mut text, mut len) = (0u128, 0);
            for octet in address.octets().into_iter().rev() {
                let digits = [
                    b'0' + octet / 100,
                    b'0' + octet / 10 % 10,
                    b'0' + octet % 10,
                    b'.',
                ];
                let zeros = u32::from(octet < 100) + u32::from(octet < 10);
                text = text << (32 - 8 * zeros)
                    | u128::from(u32::from_le_bytes(digits) >> (8 * zeros));
                len += 4 - zeros as usize;
            }
            let text = text.to_le_bytes();
            CompactString::new(&str::from_utf8(&text).expect("digits and dots are text")[..len - 1])
        }
        IpAddr::V6(address) => {
            let network = Ipv6Addr::from_bits(address.to_bits() >> 64 << 64);
            format_compact!("{network}/64")
        }
    }
}

/// Whether `text` could be the [`key`] of some address.
pub(super) fn could_be_key(text: &str) -> bool {
    text.ends_with("::/64") || (text.len() <= 15 && text.parse::<std::net::Ipv4Addr>().is_ok())
}

#[cfg(test)]
mod tests {
    use http::{HeaderName, HeaderValue};
    use proptest::prelude::*;

    use super::*;
    use crate::http::tests::seeded;

    fn client(peer: &str, header: &'static str, lines: &[&[u8]]) -> String {
        let config = HttpConfig {
            trusted_proxies: vec!["10.0.0.0/8".parse().unwrap()],
            forwarded_header: HeaderName::from_static(header),
            ..HttpConfig::default()
        };
        let mut headers = HeaderMap::new();
        for line in lines {
            headers.append(header, HeaderValue::from_bytes(line).unwrap());
        }
        key(config.client_address(peer.parse().unwrap(), &headers)).into()
    }

    fn behind_proxy(lines: &[&[u8]]) -> String {
        client("10.0.0.1", "x-forwarded-for", lines)
    }

    #[test]
    fn only_a_trusted_peer_can_name_the_client() {
        let claim: &[&[u8]] = &[b"203.0.113.9"];
        assert_eq!(client("192.0.2.1", "x-forwarded-for", claim), "192.0.2.1");
        assert_eq!(
            client("::ffff:10.0.0.1", "x-forwarded-for", claim),
            "203.0.113.9"
        );
    }

    #[test]
    fn the_client_is_the_rightmost_untrusted_address() {
        assert_eq!(
            behind_proxy(&[b"198.51.100.1, 192.0.2.1, 10.1.1.1"]),
            "192.0.2.1"
        );
        assert_eq!(
            behind_proxy(&[b"198.51.100.1", b"192.0.2.1:5555,", b"10.2.2.2"]),
            "192.0.2.1"
        );
        assert_eq!(behind_proxy(&[b"[2001:db8::7]:443"]), "2001:db8::/64");
        assert_eq!(behind_proxy(&[b"10.3.3.3, 10.2.2.2"]), "10.3.3.3");
        assert_eq!(behind_proxy(&[]), "10.0.0.1");
    }

    #[test]
    fn nothing_left_of_an_unreadable_entry_is_believed() {
        assert_eq!(
            behind_proxy(&[b"198.51.100.1, unknown, 10.2.2.2"]),
            "10.2.2.2"
        );
    }

    #[test]
    fn the_standard_header_is_read_with_its_quoting() {
        for (line, expected) in [
            (
                r#"for=198.51.100.1, proto=https;For="192.0.2.1:80""#,
                "192.0.2.1",
            ),
            (
                r#"for="[2001:db8:0:1::7]:4711", for=10.0.0.2"#,
                "2001:db8:0:1::/64",
            ),
            (
                r#"for=192.0.2.1;host="x\",for=198.51.100.1;for=198.51.100.2""#,
                "192.0.2.1",
            ),
            ("for=198.51.100.1, for=_hidden", "10.0.0.1"),
        ] {
            assert_eq!(
                client("10.0.0.1", "forwarded", &[line.as_bytes()]),
                expected,
                "{line}"
            );
        }
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn no_text_of_the_clients_changes_who_it_is(
            text in r#"(for=|"|\\|,|;|\[|\]|:| |10\.0\.0\.2|203\.0\.113\.9|::1|é|[!-~]){0,16}"#,
        ) {
            for (header, added) in [("x-forwarded-for", "192.0.2.1"), ("forwarded", "for=\"192.0.2.1\"")] {
                let line = format!("{text}, {added}");
                prop_assert_eq!(client("10.0.0.1", header, &[line.as_bytes()]), "192.0.2.1");
                prop_assert!(could_be_key(&client("10.0.0.1", header, &[text.as_bytes()])));
            }
        }

        #[test]
        fn an_ipv4_key_is_its_usual_spelling(address: std::net::Ipv4Addr) {
            prop_assert_eq!(key(address.into()), address.to_string());
            prop_assert_eq!(key(address.to_ipv6_mapped().into()), address.to_string());
        }
    }
}
