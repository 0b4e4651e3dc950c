//! Responses that carry no decision.

use std::borrow::Cow;

use http_body_util::Full;
use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use serde::{Deserialize, Serialize};
use serde_json::json;

pub type Response = hyper::Response<Full<Bytes>>;

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");

pub fn content(status: StatusCode, media_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub fn text(status: StatusCode, body: &'static str) -> Response {
    content(status, "text/plain; charset=utf-8", body)
}

pub fn json(value: &impl Serialize) -> Response {
    content(StatusCode::OK, "application/json", to_json(value))
}

pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("replies have only text for keys")
}

pub fn no_content() -> Response {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}

/// A request that cannot be acted on.
pub struct Problem {
    pub status: StatusCode,
    code: &'static str,
    detail: Cow<'static, str>,
}

impl Problem {
    pub fn new(
        status: StatusCode,
        code: &'static str,
        detail: impl Into<Cow<'static, str>>,
    ) -> Self {
        Self {
            status,
            code,
            detail: detail.into(),
        }
    }

    pub fn malformed(detail: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "malformed_request", detail)
    }

    pub fn too_large(detail: String) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", detail)
    }

    pub fn not_found(code: &'static str, detail: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::NOT_FOUND, code, detail)
    }

    pub fn needs_token(which: &str) -> Self {
        let detail = format!(
            "this needs the {which} token, as `Authorization: Bearer TOKEN` or `Driftgate-Token: TOKEN`"
        );
        Self::new(StatusCode::UNAUTHORIZED, "token_required", detail)
    }

    pub fn into_response(self) -> Response {
        let body = json!({
            "type": "about:blank",
            "title": self.status.canonical_reason(),
            "status": self.status.as_u16(),
            "code": self.code,
            "detail": self.detail,
        });
        let mut response = content(self.status, "application/problem+json", body.to_string());
        if self.status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

/// Reads a request's JSON body.
pub fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Problem> {
    serde_json::from_slice(body).map_err(|error| {
        // Tracking the path slows parsing down, so only a second pass over a bad body does it.
        let mut again = serde_json::Deserializer::from_slice(body);
        let placed = serde_path_to_error::deserialize::<_, T>(&mut again).err();
        let why = placed.map_or_else(|| error.to_string(), |placed| placed.to_string());
        Problem::malformed(format!("cannot read the JSON body: {why}"))
    })
}
