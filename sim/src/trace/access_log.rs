//! Splits the lines of a log in Common or Combined Log Format.

use memchr::{memchr, memchr_iter};

use super::row::Row;

pub(super) const COLUMNS: [&str; 9] = [
    "client", "user", "time", "method", "path", "status", "bytes", "referer", "agent",
];

/// `None` if the line lacks a client or a `[time]`. Whatever follows those may be cut short.
pub(super) fn split(line: &[u8], row: &mut Row) -> Option<()> {
    row.clear();
    let open = memchr_iter(b'[', line).find(|&at| {
        at > 0
            && line[at - 1] == b' '
            && line.get(at + 1).is_some_and(u8::is_ascii_digit)
            && !is_address(&line[at..])
    })?;
    let close = open + memchr(b']', &line[open..])?;
    let (client, user) = client_and_user(&line[..open])?;
    row.push(client);
    row.push(user);
    row.push(&line[open + 1..close]);

    let mut rest = &line[close + 1..];
    let mut request = words(next_field(&mut rest));
    row.push(request.next().unwrap_or_default());
    let target = request.next().unwrap_or_default();
    row.push(&target[..memchr(b'?', target).unwrap_or(target.len())]);
    for _ in ["status", "bytes", "referer", "agent"] {
        row.push(next_field(&mut rest));
    }
    Some(())
}

/// Whether a bracket opens an IPv6 address, as in `[2001:db8::1]`.
fn is_address(bracketed: &[u8]) -> bool {
    let mut inside = bracketed[1..].iter().take_while(|&&byte| byte != b']');
    inside.all(|&byte| byte.is_ascii_hexdigit() || byte == b':')
}

/// The client is the word before the ident field, which is `-` on every server in use. Counting
/// from there passes over a virtual host or a syslog prefix, and allows spaces in the user.
fn client_and_user(head: &[u8]) -> Option<(&[u8], &[u8])> {
    let Some(ident) = head.windows(3).position(|window| window == b" - ") else {
        let mut words = words(head);
        let (client, _ident, user) = (words.next()?, words.next()?, words.next()?);
        return words.next().is_none().then_some((client, user));
    };
    let user = &head[ident + 3..];
    let mut before = words(&head[..ident]).rev();
    let mut client = before.next()?;
    if user.trim_ascii().is_empty() {
        // The dash was the user, so this word was the ident.
        return Some((before.next().unwrap_or(client), b"-"));
    }
    // A logged `X-Forwarded-For` lists the client first.
    while let Some(earlier) = before.next().and_then(|word| word.strip_suffix(b",")) {
        client = earlier;
    }
    Some((client, user))
}

fn words(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty())
}

/// Takes a word, or a quoted field in which `\"` is not the end.
fn next_field<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let text = rest.trim_ascii_start();
    let (text, end) = match text.strip_prefix(b"\"") {
        Some(text) => {
            let backslashes = |at: usize| {
                text[..at]
                    .iter()
                    .rev()
                    .take_while(|&&byte| byte == b'\\')
                    .count()
            };
            (
                text,
                memchr_iter(b'"', text).find(|&at| backslashes(at) % 2 == 0),
            )
        }
        None => (text, text.iter().position(u8::is_ascii_whitespace)),
    };
    *rest = end.map_or(&[], |end| &text[end + 1..]);
    &text[..end.unwrap_or(text.len())]
}
