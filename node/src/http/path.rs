//! Request targets, and the ways in which servers read them.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

/// A path's segments, percent-decoded. None is empty.
pub(super) type Segments<'a> = SmallVec<[Cow<'a, str>; 8]>;

/// Splits a request target into its path and query. An absolute URL loses its scheme and host.
pub(super) fn split_target(target: &str) -> (&str, &str) {
    let target = target.split_once('#').map_or(target, |(kept, _)| kept);
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    if !path.starts_with('/')
        && let Some((_, rest)) = path.split_once("://")
    {
        return (rest.find('/').map_or("/", |at| &rest[at..]), query);
    }
    (path, query)
}

/// The path as a server reads it that routes on what was sent, as axum does.
pub(super) fn literal(path: &str) -> Segments<'_> {
    path.split('/')
        .filter(|segment| !segment.is_empty())
        .map(decode)
        .collect()
}

/// Adds the segments of a target's path to `segments`, in one pass. It gives up, with `false`, on a
/// path that [`normal`] and [`literal`] might read differently.
#[inline]
pub(super) fn split_plain<'a>(target: &'a str, segments: &mut Segments<'a>) -> bool {
    if !target.starts_with('/') {
        return false;
    }
    let mut start = 0;
    for (at, byte) in target.bytes().chain([b'?']).enumerate() {
        match byte {
            b'/' | b'?' | b'#' => {
                if start < at {
                    segments.push(Cow::Borrowed(&target[start..at]));
                }
                if byte != b'/' {
                    break;
                }
                start = at + 1;
            }
            b'%' | b'\\' | b';' => return false,
            b'.' if at == start => return false,
            _ => {}
        }
    }
    true
}

/// The path as a server reads it that normalises first: nginx decodes `%2F` and resolves dots,
/// WHATWG parsers take `\` for `/`, and servlet containers drop `;parameters`.
pub(super) fn normal(path: &str) -> Segments<'static> {
    let mut segments = Segments::new();
    for segment in decode(path).split(['/', '\\']) {
        match segment.split_once(';').map_or(segment, |(name, _)| name) {
            "" | "." => {}
            ".." => drop(segments.pop()),
            name => segments.push(Cow::Owned(name.to_owned())),
        }
    }
    segments
}

/// One spelling for all the spellings of a path.
pub(super) fn canonical(path: &str) -> String {
    format!("/{}", normal(path).join("/")).to_ascii_lowercase()
}

fn decode(text: &str) -> Cow<'_, str> {
    if text.contains('%') {
        percent_decode_str(text).decode_utf8_lossy()
    } else {
        Cow::Borrowed(text)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::http::tests::seeded;

    #[test]
    fn every_spelling_of_a_path_is_the_same_path() {
        for target in [
            "/search",
            "/search/",
            "//search",
            "/./search",
            "/a/../search",
            "/../../search",
            "/a/%2e%2E/search",
            "/a%2f..%2fsearch",
            "/%73earch?q=/other",
            "/a\\..\\search",
            "/a/..;/search;jsessionid=1",
            "/SEARCH#top",
            "http://example.com/search?x=http://y/z",
        ] {
            assert_eq!(canonical(split_target(target).0), "/search", "{target}");
        }
    }

    #[test]
    fn a_path_is_decoded_once() {
        assert_eq!(canonical("/a/%252e%252e/b"), "/a/%2e%2e/b");
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn any_target_normalises_to_real_segments(
            target in r"(/|\.|%|2e|2F|%ff|\\|;|\?|#|://|a|é|\PC){0,24}",
        ) {
            let (path, _) = split_target(&target);
            let segments = normal(path);
            for segment in &segments {
                prop_assert!(!matches!(&**segment, "" | "." | "..") && !segment.contains('/'));
            }
            let mut plain = Segments::new();
            if split_plain(&target, &mut plain) {
                prop_assert_eq!(segments.to_vec(), plain.to_vec());
                prop_assert_eq!(segments.to_vec(), literal(path).to_vec());
            }
        }
    }
}
