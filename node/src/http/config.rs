//! The `[http]` table.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use driftgate_crdt::Policies;
use driftgate_crdt::text::{Percent, Span};
use http::{HeaderMap, HeaderName};
use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Deserializer, de};

use super::Rule;
use super::rules::RuleSet;
use crate::config::{Invalid, read_text, values};
use crate::{Config, ConfigBuilder, ConfigError, Secret};

/// A longer request id is not echoed.
const MAX_REQUEST_ID_LEN: usize = 200;

/// Who clients are, and what they are told.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct HttpConfig {
    /// Where `driftgate serve` listens, if not at the default that [`Config::http_address`] gives.
    #[serde(deserialize_with = "values::listen")]
    pub listen: Option<SocketAddr>,
    /// The proxies whose word on the client's address is believed.
    #[serde(deserialize_with = "networks")]
    pub trusted_proxies: Vec<IpNet>,
    /// The header in which those proxies list addresses. `Forwarded` is read as RFC 7239 has it,
    /// and any other as `X-Forwarded-For` is.
    #[serde(deserialize_with = "header_name")]
    pub forwarded_header: HeaderName,
    /// The quota headers to send.
    #[serde(deserialize_with = "dialects")]
    pub headers: Dialects,
    /// Up to this much is added at random to a `Retry-After`, in whole seconds.
    pub retry_jitter: Percent,
    /// The request header whose value a problem body repeats as `request_id`.
    #[serde(deserialize_with = "header_name")]
    pub request_id_header: HeaderName,
    /// The layer answers 503 while it has this many requests in flight.
    pub max_in_flight: Option<usize>,
    /// How long an `Idempotency-Key` is remembered for a rule's `free_retries`.
    pub idempotency_ttl: Span,
    /// This tier's part in charging a request only once.
    #[serde(deserialize_with = "stamp_role")]
    pub stamp: StampRole,
    /// How long a stamp is good for.
    pub stamp_ttl: Span,
    /// A secret to sign stamps with, in place of the cluster's.
    pub stamp_secret_file: Option<PathBuf>,
}

impl Default for HttpConfig {
    fn default() -> Self {
        Self {
            listen: None,
            trusted_proxies: Vec::new(),
            forwarded_header: HeaderName::from_static("x-forwarded-for"),
            headers: Dialects::default(),
            retry_jitter: Percent::from_fraction(0.1),
            request_id_header: HeaderName::from_static("x-request-id"),
            max_in_flight: None,
            idempotency_ttl: Span(Duration::from_secs(600)),
            stamp: StampRole::Off,
            stamp_ttl: Span(Duration::from_secs(5)),
            stamp_secret_file: None,
        }
    }
}

/// Which quota headers are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialects {
    /// `RateLimit-Limit`, `RateLimit-Remaining` and `RateLimit-Reset`.
    pub three_field: bool,
    /// `RateLimit` and `RateLimit-Policy`.
    pub structured: bool,
    /// `X-RateLimit-Limit`, `X-RateLimit-Remaining` and `X-RateLimit-Reset`.
    pub legacy: Option<LegacyReset>,
}

impl Default for Dialects {
    fn default() -> Self {
        Self {
            three_field: true,
            structured: true,
            legacy: None,
        }
    }
}

/// What `X-RateLimit-Reset` holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LegacyReset {
    /// A Unix time, as at GitHub.
    UnixTime,
    /// Seconds from now, as in Envoy.
    Seconds,
}

/// Where a tier stands among those that a request passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StampRole {
    /// It neither reads nor writes stamps.
    Off,
    /// The first tier. It believes no stamp, and replaces any with its own.
    Issue,
    /// A middle tier. It believes a stamp from a trusted proxy, and passes one on.
    Relay,
    /// The last tier. It believes a stamp from a trusted proxy.
    Accept,
}

impl HttpConfig {
    /// The id that a request came with, if it is fit to repeat.
    pub fn request_id<'a>(&self, headers: &'a HeaderMap) -> Option<&'a str> {
        let id = headers.get(&self.request_id_header)?.to_str().ok()?;
        (1..=MAX_REQUEST_ID_LEN).contains(&id.len()).then_some(id)
    }

    /// The secrets in `stamp_secret_file`, if there is one.
    pub(crate) fn stamp_secrets(&self) -> Result<Option<Vec<Secret>>, ConfigError> {
        let read =
            |path: &PathBuf| Secret::parse_list(&read_text(path)?, &path.display().to_string());
        self.stamp_secret_file.as_ref().map(read).transpose()
    }
}

impl Config {
    pub(crate) fn validate_http(&self, policies: &Policies) -> Result<(), Invalid> {
        let http = &self.http;
        let seconds = |span: Span| span.0.as_secs_f64();
        let has_certificates = (self.cluster.as_ref()).is_some_and(|c| c.certificates.is_some());
        let (key, why) = if !(0.0..=1.0).contains(&http.retry_jitter.fraction()) {
            ("retry_jitter", "must be from 0% to 100%")
        } else if http.max_in_flight == Some(0) {
            (
                "max_in_flight",
                "must be at least 1; leave it out for no limit",
            )
        } else if !(1.0..=86_400.0).contains(&seconds(http.idempotency_ttl)) {
            ("idempotency_ttl", "must be from 1s to 24h")
        } else if !(0.1..=60.0).contains(&seconds(http.stamp_ttl)) {
            ("stamp_ttl", "must be from 100ms to 1min")
        } else if http.stamp != StampRole::Off
            && has_certificates
            && http.stamp_secret_file.is_none()
        {
            (
                "stamp",
                "needs `stamp_secret_file`, since a cluster with certificates has no secret",
            )
        } else {
            return RuleSet::validate(&self.rules, policies)
                .map_err(|error| Invalid::at("rule", Some(error.index), error.field, &error));
        };
        Err(Invalid::at("http", None, key, format!("`{key}` {why}")))
    }
}

impl ConfigBuilder {
    /// Sets the `[http]` table.
    pub fn http(mut self, http: HttpConfig) -> Self {
        self.config.http = http;
        self
    }

    /// Adds a rule.
    pub fn rule(mut self, rule: Rule) -> Self {
        self.config.rules.push(rule);
        self
    }
}

/// A list, or one string that may have commas in it.
pub(super) fn one_or_many<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    values::list(from, |text| text.split(',').collect())
}

fn networks<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<IpNet>, D::Error> {
    let network = |text: &String| {
        let network = (text.parse().ok()).or_else(|| Some(text.parse::<IpAddr>().ok()?.into()));
        network.map(unmapped).ok_or_else(|| {
            de::Error::custom(format!(
                "{text:?} is not an address or a network such as \"10.0.0.0/8\""
            ))
        })
    };
    one_or_many(from)?.iter().map(network).collect()
}

/// Peers are compared as IPv4 when they are IPv4-mapped, so networks must be too.
fn unmapped(network: IpNet) -> IpNet {
    match (
        network.addr().to_canonical(),
        network.prefix_len().checked_sub(96),
    ) {
        (IpAddr::V4(address), Some(prefix)) => Ipv4Net::new_assert(address, prefix).into(),
        _ => network,
    }
}

fn header_name<'de, D: Deserializer<'de>>(from: D) -> Result<HeaderName, D::Error> {
    let text = String::deserialize(from)?;
    (text.trim().parse()).map_err(|_| de::Error::custom(format!("{text:?} is not a header name")))
}

fn stamp_role<'de, D: Deserializer<'de>>(from: D) -> Result<StampRole, D::Error> {
    let text = String::deserialize(from)?;
    match text.trim().to_ascii_lowercase().as_str() {
        "off" => Ok(StampRole::Off),
        "issue" => Ok(StampRole::Issue),
        "relay" => Ok(StampRole::Relay),
        "accept" => Ok(StampRole::Accept),
        _ => Err(de::Error::custom(format!(
            "{text:?} is not one of off, issue, relay and accept"
        ))),
    }
}

fn dialects<'de, D: Deserializer<'de>>(from: D) -> Result<Dialects, D::Error> {
    let mut dialects = Dialects {
        three_field: false,
        structured: false,
        legacy: None,
    };
    for name in one_or_many(from)? {
        match name.to_ascii_lowercase().replace('_', "-").as_str() {
            "three-field" => dialects.three_field = true,
            "structured" => dialects.structured = true,
            "legacy" | "legacy-unix" | "legacy-seconds" if dialects.legacy.is_some() => {
                return Err(de::Error::custom(
                    "the legacy dialects share their headers: choose one",
                ));
            }
            "legacy" | "legacy-unix" => dialects.legacy = Some(LegacyReset::UnixTime),
            "legacy-seconds" => dialects.legacy = Some(LegacyReset::Seconds),
            _ => {
                return Err(de::Error::custom(format!(
                    "{name:?} is not one of three-field, structured, legacy-unix and legacy-seconds"
                )));
            }
        }
    }
    Ok(dialects)
}
