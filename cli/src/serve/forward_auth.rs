//! Forward-auth: a gateway describes a client's request, and the configured rules decide it.
//!
//! Nothing is taken from the check's own query, to which some gateways append the client's.

use std::mem;

use driftgate::http::{RequestHead, STAMP_HEADER};
use driftgate::{Algorithm, Config};
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::{HeaderMap, Method, StatusCode};
use tracing::warn;

use super::Daemon;
use super::reply::{Problem, Response};

const FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
const HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const URI: HeaderName = HeaderName::from_static("x-forwarded-uri");
const LENGTH: HeaderName = HeaderName::from_static("x-forwarded-content-length");

/// Chosen by the path, which a client cannot set.
#[derive(Clone, Copy, PartialEq)]
pub enum Gateway {
    /// Leaves `X-Forwarded-Content-Length` as the client sent it, so it is not believed.
    Plain,
    /// Sets `X-Forwarded-Content-Length`.
    Sized,
    /// Sets it too, and takes only 403 for a refusal, and no body.
    Nginx,
}

pub async fn answer(
    daemon: &Daemon,
    gateway: Gateway,
    headers: &HeaderMap,
) -> Result<Response, Problem> {
    let in_force = daemon.in_force();
    if !in_force.tokens.may_check(headers) {
        return Err(Problem::needs_token("check"));
    }
    in_force
        .first_forward_auth
        .call_once(|| warn_of_permits(&in_force.config));
    let required = |name: HeaderName| {
        last(headers, &name)
            .ok_or_else(|| Problem::malformed(format!("the gateway must set the header {name}")))
    };
    let method = Method::from_bytes(required(METHOD)?)
        .map_err(|_| Problem::malformed(format!("{METHOD} is not a method")))?;
    let target = String::from_utf8_lossy(required(URI)?);

    // Without it, every client would look like the same one.
    required(FOR)?;

    let mut request = RequestHead::new(&method, &target, headers).via_gateway();
    if let Some(host) = last(headers, &HOST).and_then(|host| str::from_utf8(host).ok()) {
        request = request.with_host(host);
    }
    let length = last(headers, &LENGTH).filter(|_| gateway != Gateway::Plain);
    let length = length.and_then(|length| str::from_utf8(length).ok()?.parse().ok());
    let has_no_body = matches!(
        method,
        Method::GET | Method::HEAD | Method::OPTIONS | Method::DELETE
    );
    request = request.with_body_size(length.or(has_no_body.then_some(0)));

    let outcome = daemon.gate.check(&request).await;
    let is_allowed = outcome.answer.is_allowed();
    let request_id = (!is_allowed).then(|| in_force.config.http.request_id(headers));
    let mut response = outcome.answer.into_response(request_id.flatten());
    if let Some(stamp) = outcome.stamp {
        response.headers_mut().insert(STAMP_HEADER, stamp);
    }
    if gateway == Gateway::Nginx && !is_allowed {
        let status = mem::replace(response.status_mut(), StatusCode::FORBIDDEN);
        let problem = HeaderValue::from_maybe_shared(mem::take(response.body_mut()));
        let headers = response.headers_mut();
        headers.remove(CONTENT_TYPE);
        headers.insert("driftgate-status", status.as_u16().into());
        headers.insert(
            "driftgate-problem",
            problem.expect("a problem is one line of ASCII"),
        );
    }
    Ok(response.map(Full::new))
}

/// A gateway does not say when a request has ended, so a permit is freed as soon as it is taken.
fn warn_of_permits(config: &Config) {
    for policy in &config.policies {
        if policy.algorithm == Algorithm::Concurrency {
            warn!(
                policy = policy.name,
                "forward-auth cannot hold a permit, so this policy limits only callers of the HTTP API"
            );
        }
    }
}

/// A gateway that appends to a client's header puts its own value last.
fn last<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a [u8]> {
    Some(headers.get_all(name).iter().next_back()?.as_bytes())
}
