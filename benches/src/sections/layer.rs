//! The time that the tower layer adds to a request, beside tower_governor's.

use std::convert::Infallible;
use std::hint::black_box;
use std::net::{Ipv4Addr, SocketAddr};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{HeaderName, HeaderValue, Request, Response};
use axum::response::IntoResponse;
use tower::{Layer, Service, ServiceExt};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;

use crate::Options;
use crate::support::cluster::{Cluster, policy, rules};
use crate::support::table::{Table, nanos, ratio};
use crate::support::timing::median;

const BATCH: u32 = 64;
const BATCHES: u32 = 16;

/// No client reaches it, and its numbers are as long as an everyday limit's.
const LIMIT: &str = "9000/min";

/// Gives the nanoseconds for one request, from one round of them.
type Round = Box<dyn FnMut() -> f64>;

pub fn run(options: &Options) {
    let handler = tower::service_fn(async |_: Request<Body>| Ok("hello".into_response()));
    let mut governor = GovernorConfigBuilder::default();
    let governor = governor
        .per_millisecond(6)
        .burst_size(9000)
        .use_headers()
        .finish();
    let governor = GovernorLayer::<_, _, Body>::new(governor.unwrap());
    let mut cases = vec![
        ("no layer", round(handler)),
        ("tower_governor, 2 headers", round(governor.layer(handler))),
        (
            "no limiter, 5 fixed fields",
            round(handler.map_response(add_fixed_fields)),
        ),
    ];
    let files = [
        ("5 headers (the default)", String::new()),
        ("3 headers", "[http]\nheaders = ['three-field']".to_owned()),
        ("2 headers", "[http]\nheaders = ['structured']".to_owned()),
        ("no headers", "[http]\nheaders = []".to_owned()),
        ("1,000 rules", rules(1000)),
        ("10,000 rules", rules(10_000)),
        ("2 limits", policy("other", LIMIT, "")),
    ];
    let mut clusters = Vec::new();
    for (name, rest) in files.into_iter().filter(|(name, _)| options.wants(name)) {
        let cluster = Cluster::start(&(policy("api", LIMIT, "") + &rest));
        cases.push((name, round(cluster.node.layer().layer(handler))));
        clusters.push(cluster);
    }

    // The cases take turns, so that a noisy moment falls on all of them.
    let mut times = vec![Vec::new(); cases.len()];
    for _ in 0..options.pick(301, 1001) {
        for ((_, round), times) in cases.iter_mut().zip(&mut times) {
            times.push(round());
        }
    }
    let times: Vec<f64> = times.into_iter().map(median).collect();
    let table = Table::new(
        "The time added to an allowed request, from 10,000 addresses in turn.",
        &["Layer", "added", "tower_governor ≥ 2"],
    );
    for (nth, (name, _)) in cases.iter().enumerate().skip(1) {
        let added = times[nth] - times[0];
        let judged = name.contains("header") && !name.contains("no ") && nth > 1;
        let against = judged.then(|| ratio((times[1] - times[0]) / added, 2.0));
        table.row(name, [nanos(added)].into_iter().chain(against));
    }
}

/// The least that the default headers can cost: nothing is decided, formatted or allocated.
fn add_fixed_fields(mut response: Response<Body>) -> Response<Body> {
    const NAMES: [HeaderName; 5] = [
        HeaderName::from_static("ratelimit-limit"),
        HeaderName::from_static("ratelimit-remaining"),
        HeaderName::from_static("ratelimit-reset"),
        HeaderName::from_static("ratelimit"),
        HeaderName::from_static("ratelimit-policy"),
    ];
    for name in NAMES {
        (response.headers_mut()).insert(name, const { HeaderValue::from_static("1") });
    }
    response
}

/// Building the requests is not timed. Dropping them and their responses is.
fn round<S, B>(mut service: S) -> Round
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + 'static,
{
    let mut clients = (0..10_000).cycle();
    let mut request = move || {
        let address = Ipv4Addr::from_bits(0xc612_0000 + clients.next().unwrap());
        let request = Request::get("/v1/thing-500/7?page=2")
            .extension(ConnectInfo(SocketAddr::from((address, 50_000))))
            .header("host", "example.com");
        request.body(Body::empty()).unwrap()
    };
    Box::new(move || {
        let mut taken = Duration::ZERO;
        for _ in 0..BATCHES {
            let requests: Vec<_> = (0..BATCH).map(|_| request()).collect();
            let start = Instant::now();
            for request in requests {
                let future = std::pin::pin!(service.call(request));
                let polled = future.poll(&mut Context::from_waker(Waker::noop()));
                assert!(
                    matches!(black_box(&polled), Poll::Ready(Ok(response)) if response.status() == 200)
                );
            }
            taken += start.elapsed();
        }
        taken.as_nanos() as f64 / f64::from(BATCH * BATCHES)
    })
}
