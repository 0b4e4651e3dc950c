//! Where a rule's key comes from.

use std::borrow::Cow;
use std::ops::Deref;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use compact_str::{CompactString, format_compact};
use http::HeaderName;
use http::header::AUTHORIZATION;

use super::pattern::Pattern;
use crate::http::digest::digest;
use crate::http::{RequestHead, address, path};

const GLOBAL: &str = "global";
const HASHED: &str = "hash:";
/// Joins the parts of a compound key. No part contains it.
pub(super) const SEPARATOR: char = '\t';
/// Longer text is hashed, so that a client cannot choose how much memory its key takes.
const MAX_VERBATIM_LEN: usize = 256;

/// A key that is borrowed from the request where it can be.
#[derive(Clone)]
pub(crate) enum Key<'a> {
    Borrowed(&'a str),
    Owned(CompactString),
}

impl Deref for Key<'_> {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        match self {
            Self::Borrowed(text) => text,
            Self::Owned(text) => text,
        }
    }
}

impl<'a> Key<'a> {
    /// The key for text that the client chose. It is the text itself, unless that is long, is not
    /// printable, or would reach the bucket or the exemption of an address or another made-up key.
    pub(super) fn from_request(bytes: &'a [u8]) -> Option<Self> {
        let is_verbatim = |text: &&str| {
            text.len() <= MAX_VERBATIM_LEN
                && !text.bytes().any(|byte| byte.is_ascii_control())
                && !text.starts_with(HASHED)
                && *text != GLOBAL
                && !address::could_be_key(text)
        };
        match str::from_utf8(bytes).ok().filter(is_verbatim) {
            Some("") => None,
            Some(text) => Some(Self::Borrowed(text)),
            None => {
                let hash = URL_SAFE_NO_PAD.encode(digest(&[bytes]));
                Some(Self::Owned(format_compact!("{HASHED}{hash}")))
            }
        }
    }

    pub(super) fn from_text(text: &str) -> Option<Key<'static>> {
        Key::from_request(text.as_bytes()).map(Key::into_owned)
    }

    pub(crate) fn into_owned(self) -> Key<'static> {
        match self {
            Self::Borrowed(text) => Key::Owned(text.into()),
            Self::Owned(text) => Key::Owned(text),
        }
    }
}

/// One part of a key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Source {
    Address,
    Global,
    Bearer,
    Method,
    Host,
    Path,
    Header(HeaderName),
    Query(String),
    /// The path's segment at this position.
    Segment(usize),
}

impl Source {
    pub(super) fn parse(text: &str, pattern: &Pattern) -> Result<Self, String> {
        let (kind, name) = text.split_once(':').unwrap_or((text, ""));
        match (kind.trim().to_ascii_lowercase().as_str(), name.trim()) {
            ("ip", "") => Ok(Self::Address),
            ("global", "") => Ok(Self::Global),
            ("bearer", "") => Ok(Self::Bearer),
            ("method", "") => Ok(Self::Method),
            ("host", "") => Ok(Self::Host),
            ("path", "") => Ok(Self::Path),
            ("header", name) => (name.parse().map(Self::Header))
                .map_err(|_| format!("{name:?} is not a header name")),
            ("query", name) if !name.is_empty() => Ok(Self::Query(name.to_owned())),
            ("param", name) if !name.is_empty() => (pattern.position(name).map(Self::Segment))
                .ok_or_else(|| format!("the rule's path has no {{{name}}}")),
            _ => Err(format!(
                "{text:?} is not one of ip, global, bearer, method, host, path, header:NAME, \
                 query:NAME and param:NAME"
            )),
        }
    }

    /// What a key from here stands for, unless its policy says.
    pub(super) fn scope(&self) -> &'static str {
        match self {
            Self::Address => "ip",
            Self::Global => GLOBAL,
            Self::Method | Self::Host | Self::Path => "endpoint",
            Self::Bearer | Self::Header(_) | Self::Query(_) | Self::Segment(_) => "key",
        }
    }

    /// `None` stands for the client's address: asked for, or because the request has no such text.
    ///
    /// Text that is given twice counts as not given, since the application may read either one.
    #[inline]
    pub(super) fn read<'a>(
        &self,
        request: &RequestHead<'a>,
        segments: &[Cow<'_, str>],
    ) -> Option<Key<'a>> {
        let header = |name: &HeaderName| {
            only(request.headers().get_all(name)).map(|value| value.as_bytes().trim_ascii())
        };
        match self {
            Self::Address => None,
            Self::Global => Some(Key::Borrowed(GLOBAL)),
            Self::Header(name) => Key::from_request(header(name)?),
            Self::Bearer => {
                let (scheme, token) = header(&AUTHORIZATION)?.split_at_checked(7)?;
                let is_bearer = scheme.eq_ignore_ascii_case(b"bearer ");
                Key::from_request(is_bearer.then_some(token.trim_ascii())?)
            }
            Self::Method => Key::from_request(request.method().as_str().as_bytes()),
            Self::Host => Key::from_text(&request.host()?.to_ascii_lowercase()),
            Self::Path => Key::from_text(&path::canonical(request.path())),
            Self::Query(name) => {
                let pairs = form_urlencoded::parse(request.query().as_bytes());
                Key::from_text(&only(pairs.filter(|(other, _)| other == name))?.1)
            }
            Self::Segment(position) => Key::from_text(segments.get(*position)?),
        }
    }
}

fn only<T>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items = items.into_iter();
    items.next().filter(|_| items.next().is_none())
}
