//! One closed-loop load generator for every server, on one thread.

use std::fs;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitRequest;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::Code;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_client::RateLimitServiceClient;
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::servers::Server;

const IN_FLIGHT: usize = 64;
const KEYS: usize = 10_000;

pub enum Load {
    /// One request for each key.
    Http(Vec<String>),
    Redis(Vec<String>),
    Grpc,
}

#[derive(Clone, Copy)]
pub struct Measured {
    /// Requests a second.
    pub rate: f64,
    /// Seconds of the server's CPU for each request, over all its threads.
    pub cpu: f64,
}

impl Measured {
    pub fn median(runs: &[Self]) -> Self {
        let median = |of: fn(&Self) -> f64| {
            let mut values: Vec<_> = runs.iter().map(of).collect();
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        };
        Self {
            rate: median(|run| run.rate),
            cpu: median(|run| run.cpu),
        }
    }
}

fn key(index: usize) -> String {
    format!("10.0.{}.{}", index / 256, index % 256)
}

fn for_each_key(request: impl Fn(String) -> String) -> Vec<String> {
    (0..KEYS).map(key).map(request).collect()
}

impl Load {
    pub fn check() -> Self {
        Self::Http(for_each_key(|key| {
            let body = format!(r#"{{"policy":"api","key":"{key}"}}"#);
            format!(
                "POST /v1/check HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            )
        }))
    }

    pub fn forward_auth() -> Self {
        Self::Http(for_each_key(|key| {
            format!(
                "GET /v1/forward-auth HTTP/1.1\r\nhost: a\r\nx-forwarded-method: GET\r\n\
                 x-forwarded-uri: /search?q=1\r\nx-forwarded-for: {key}\r\n\r\n"
            )
        }))
    }

    pub fn gcra(script: &str) -> Self {
        Self::Redis(for_each_key(|key| {
            redis_command(&["EVALSHA", script, "1", &key])
        }))
    }

    #[tokio::main(flavor = "current_thread")]
    pub async fn measure(&self, server: Server, run: Duration) -> Measured {
        let (start, cpu_before) = (Instant::now(), cpu_seconds(server.pid));
        let keys_of = |caller: usize| {
            let keys = (caller..KEYS).step_by(IN_FLIGHT).cycle().enumerate();
            keys.take_while(move |(turn, _)| *turn == 0 || start.elapsed() < run)
                .map(|(_, key)| key)
        };
        let callers = (0..IN_FLIGHT).map(keys_of);
        let counts = match self {
            Self::Http(requests) => {
                join_all(callers.map(|keys| call(server.address, requests, keys, is_whole_http)))
                    .await
            }
            Self::Redis(requests) => {
                join_all(callers.map(|keys| call(server.address, requests, keys, is_whole_redis)))
                    .await
            }
            Self::Grpc => call_grpc(server.address, callers).await,
        };
        let count = counts.iter().sum::<usize>() as f64;
        Measured {
            rate: count / start.elapsed().as_secs_f64(),
            cpu: (cpu_seconds(server.pid) - cpu_before) / count,
        }
    }
}

async fn call(
    address: SocketAddr,
    requests: &[String],
    keys: impl Iterator<Item = usize>,
    is_whole: fn(&str) -> bool,
) -> usize {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.set_nodelay(true).unwrap();
    let (mut answer, mut count) = (Vec::with_capacity(4096), 0);
    for key in keys {
        stream.write_all(requests[key].as_bytes()).await.unwrap();
        answer.clear();
        while !is_whole(str::from_utf8(&answer).unwrap()) {
            assert_ne!(
                stream.read_buf(&mut answer).await.unwrap(),
                0,
                "the server closed"
            );
        }
        count += 1;
    }
    count
}

/// Every body here is empty or one JSON object, and comes in the same write as its head.
fn is_whole_http(answer: &str) -> bool {
    assert!(
        answer.is_empty() || answer.starts_with("HTTP/1.1 200"),
        "not allowed: {answer}"
    );
    answer.ends_with("\r\n\r\n") || answer.ends_with('}')
}

fn is_whole_redis(answer: &str) -> bool {
    assert!(
        answer.is_empty() || answer.starts_with("*3\r\n:1"),
        "not allowed: {answer}"
    );
    answer.ends_with("\r\n")
}

/// All on one connection, as from one Envoy worker.
async fn call_grpc(
    address: SocketAddr,
    callers: impl Iterator<Item = impl Iterator<Item = usize>>,
) -> Vec<usize> {
    let client = RateLimitServiceClient::connect(format!("http://{address}"))
        .await
        .unwrap();
    let call = async |keys| {
        let (mut client, mut count) = (client.clone(), 0);
        for index in keys {
            let mut request = RateLimitRequest::default();
            request.domain = "edge".into();
            let descriptor = request.descriptors.push_mut(Default::default());
            let entry = descriptor.entries.push_mut(Default::default());
            (entry.key, entry.value) = ("remote_address".into(), key(index));
            let answer = client.should_rate_limit(request).await.unwrap();
            assert_eq!(answer.get_ref().overall_code(), Code::Ok);
            count += 1;
        }
        count
    };
    join_all(callers.map(call)).await
}

pub fn redis_command(words: &[&str]) -> String {
    let bulk = words
        .iter()
        .map(|word| format!("${}\r\n{word}\r\n", word.len()));
    format!("*{}\r\n{}", words.len(), bulk.collect::<String>())
}

fn cpu_seconds(pid: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let nanos = threads.filter_map(|thread| {
        let times = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        times.split(' ').next()?.parse::<f64>().ok()
    });
    nanos.sum::<f64>() / 1e9
}
