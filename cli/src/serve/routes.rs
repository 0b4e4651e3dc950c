//! The HTTP API's paths, methods and tokens. `openapi.yaml` describes them.

use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::body::{Body, Buf, Bytes, Incoming};
use hyper::header::{ALLOW, CONTENT_SECURITY_POLICY, HeaderValue};
use hyper::{HeaderMap, Method, Request, StatusCode};
use tokio::task::spawn_blocking;

use super::checks::Call;
use super::connection::RECEIVE_TIMEOUT;
use super::forward_auth::{self, Gateway};
use super::metrics::{self, Rejected};
use super::reply::{self, Problem, Response};
use super::{Daemon, operator};
use crate::status::page;

pub const MAX_BODY_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
enum Route {
    ForwardAuth(Gateway),
    Post(Post),
    Get(Get),
}

#[derive(Clone, Copy)]
enum Post {
    Check,
    Reserve,
    Peek,
    Batch,
    Settle,
    Refund,
    Release,
    Operator(operator::Action),
}

#[derive(Clone, Copy)]
enum Get {
    Page,
    Status,
    Metrics,
    Ready,
    Healthy,
    Description,
}

fn route(path: &str) -> Option<Route> {
    Some(match path {
        "/v1/check" => Route::Post(Post::Check),
        "/v1/reserve" => Route::Post(Post::Reserve),
        "/v1/peek" => Route::Post(Post::Peek),
        "/v1/batch" => Route::Post(Post::Batch),
        "/v1/settle" => Route::Post(Post::Settle),
        "/v1/refund" => Route::Post(Post::Refund),
        "/v1/release" => Route::Post(Post::Release),
        "/v1/forward-auth" => Route::ForwardAuth(Gateway::Plain),
        "/v1/forward-auth/sized" => Route::ForwardAuth(Gateway::Sized),
        "/v1/forward-auth/nginx" => Route::ForwardAuth(Gateway::Nginx),
        "/v1/operator/inspect" => Route::Post(Post::Operator(operator::inspect)),
        "/v1/operator/reset" => Route::Post(Post::Operator(operator::reset)),
        "/v1/operator/forget" => Route::Post(Post::Operator(operator::forget)),
        "/" => Route::Get(Get::Page),
        "/v1/status" => Route::Get(Get::Status),
        "/metrics" => Route::Get(Get::Metrics),
        "/readyz" => Route::Get(Get::Ready),
        "/healthz" => Route::Get(Get::Healthy),
        "/openapi.yaml" => Route::Get(Get::Description),
        _ => return None,
    })
}

pub async fn answer(daemon: &Arc<Daemon>, mut request: Request<Incoming>) -> Response {
    let answered = match (route(request.uri().path()), request.method()) {
        (Some(Route::ForwardAuth(gateway)), _) => {
            forward_auth::answer(daemon, gateway, request.headers()).await
        }
        (Some(Route::Post(route)), &Method::POST) => post(daemon, route, &mut request).await,
        (Some(Route::Get(route)), &Method::GET | &Method::HEAD) => {
            let (daemon, headers) = (Arc::clone(daemon), std::mem::take(request.headers_mut()));
            let get = move || get(&daemon, route, &headers);
            // A report on thousands of policies must not hold up the checks on this thread.
            match route {
                Get::Page | Get::Status | Get::Metrics => {
                    spawn_blocking(get).await.expect("a report")
                }
                Get::Ready | Get::Healthy | Get::Description => get(),
            }
        }
        (Some(Route::Post(_)), _) => Ok(wrong_method("POST")),
        (Some(Route::Get(_)), _) => Ok(wrong_method("GET, HEAD")),
        (None, _) => Err(Problem::not_found(
            "unknown_path",
            "/openapi.yaml lists the paths",
        )),
    };
    answered.unwrap_or_else(|problem| {
        daemon.metrics.count(match problem.status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Rejected::Token,
            StatusCode::REQUEST_TIMEOUT => Rejected::Slow,
            StatusCode::PAYLOAD_TOO_LARGE => Rejected::Oversized,
            _ => Rejected::Malformed,
        });
        problem.into_response()
    })
}

fn wrong_method(allowed: &'static str) -> Response {
    let detail = format!("this path takes {allowed}");
    let mut response =
        Problem::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", detail).into_response();
    response
        .headers_mut()
        .insert(ALLOW, HeaderValue::from_static(allowed));
    response
}

async fn post(
    daemon: &Daemon,
    route: Post,
    request: &mut Request<Incoming>,
) -> Result<Response, Problem> {
    let in_force = daemon.in_force();
    if let Post::Operator(_) = route {
        operator::authorise(&in_force.tokens, request.headers())?;
    } else if !in_force.tokens.may_check(request.headers()) {
        return Err(Problem::needs_token("check"));
    }
    let body = receive(request.body_mut()).await?;
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
    let call = Call {
        daemon,
        in_force: &in_force,
        headers: request.headers(),
        body,
    };
    match route {
        Post::Check | Post::Reserve => call.check(matches!(route, Post::Reserve)).await,
        Post::Peek => call.peek(),
        // Boxed, so that its size is not added to every request's future.
        Post::Batch => Box::pin(call.batch()).await,
        Post::Settle => daemon.reservations.settle(body),
        Post::Release => daemon.reservations.release(body),
        Post::Refund => call.refund(),
        Post::Operator(action) => action(&daemon.node, body),
    }
}

async fn receive(body: &mut Incoming) -> Result<Bytes, Problem> {
    let too_large = || Problem::too_large(format!("a body is at most {MAX_BODY_BYTES} bytes"));
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let whole = async {
        let mut parts = Vec::new();
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| Problem::malformed(error.to_string()))?;
            let data = frame.into_data().unwrap_or_default();
            if parts.len() + data.remaining() > MAX_BODY_BYTES {
                return Err(too_large());
            } else if parts.is_empty() && body.is_end_stream() {
                return Ok(data);
            }
            parts.extend_from_slice(&data);
        }
        Ok(parts.into())
    };
    // The timer is armed only if the body did not come with the head.
    tokio::time::timeout(RECEIVE_TIMEOUT, whole)
        .await
        .unwrap_or_else(|_| {
            let detail = format!("the body did not arrive within {RECEIVE_TIMEOUT:?}");
            Err(Problem::new(
                StatusCode::REQUEST_TIMEOUT,
                "request_timeout",
                detail,
            ))
        })
}

fn get(daemon: &Daemon, route: Get, headers: &HeaderMap) -> Result<Response, Problem> {
    const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";
    let (ok, unavailable) = (StatusCode::OK, StatusCode::SERVICE_UNAVAILABLE);
    Ok(match route {
        Get::Healthy => reply::text(ok, "ok\n"),
        Get::Ready if daemon.is_draining() => reply::text(unavailable, "draining\n"),
        Get::Ready if !daemon.node.is_ready() => reply::text(unavailable, "joining\n"),
        Get::Ready => reply::text(ok, "ready\n"),
        Get::Metrics => reply::content(ok, PROMETHEUS, metrics::encode(daemon)),
        Get::Description => {
            reply::content(ok, "application/yaml", include_str!("../../openapi.yaml"))
        }
        Get::Status => {
            let tokens = &daemon.in_force().tokens;
            if tokens.is_wrong_operator(headers) {
                return Err(Problem::needs_token("operator"));
            }
            reply::json(&daemon.status(tokens.may_operate(headers)))
        }
        Get::Page => {
            let mut response = reply::content(
                ok,
                "text/html; charset=utf-8",
                page::render(&daemon.status(false)),
            );
            let only_styles =
                HeaderValue::from_static("default-src 'none'; style-src 'unsafe-inline'");
            response
                .headers_mut()
                .insert(CONTENT_SECURITY_POLICY, only_styles);
            response
        }
    })
}
