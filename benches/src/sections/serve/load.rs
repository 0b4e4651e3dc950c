//! The load generators: wrk, h2load and redis-benchmark.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use envoy_types::pb::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use envoy_types::pb::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::Entry;
use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitRequest;
use prost::Message;

use crate::support::host;

const CLIENT: &str = "192.0.2.1";

/// One request, sent again and again.
pub enum Load {
    Check(SocketAddr),
    ForwardAuth(SocketAddr),
    Envoy(SocketAddr),
    Script(SocketAddr, String),
}

/// How many requests were answered, and how many a second.
pub struct Answered {
    pub count: f64,
    pub rate: f64,
}

impl Load {
    /// Keeps `in_flight` requests under way for about a second. Every one must be allowed.
    pub fn run(&self, directory: &Path, in_flight: usize) -> Answered {
        match self {
            Self::Check(address) => {
                let body = format!(r#"{{"policy":"api","key":"{CLIENT}"}}"#);
                let script = directory.join("check.lua");
                fs::write(&script, format!("wrk.method = 'POST'\nwrk.body = '{body}'")).unwrap();
                let options = [
                    "-H",
                    "Content-Type: application/json",
                    "-s",
                    script.to_str().unwrap(),
                ];
                wrk(&format!("http://{address}/v1/check"), &options, in_flight)
            }
            Self::ForwardAuth(address) => {
                let client = format!("X-Forwarded-For: {CLIENT}");
                let headers = [
                    &client,
                    "X-Forwarded-Method: GET",
                    "X-Forwarded-Uri: /users/7",
                ];
                let options = headers.map(|header| ["-H", header]).concat();
                wrk(
                    &format!("http://{address}/v1/forward-auth"),
                    &options,
                    in_flight,
                )
            }
            Self::Envoy(address) => h2load(*address, directory, in_flight),
            Self::Script(address, hash) => redis_benchmark(*address, hash, in_flight),
        }
    }
}

fn wrk(url: &str, options: &[&str], connections: usize) -> Answered {
    let mut command = Command::new("wrk");
    command.args(["-t1", "-d1s", &format!("-c{connections}")]);
    let output = host::output(command.args(options).arg(url));
    assert!(!output.contains("Non-2xx"), "{output}");
    Answered {
        count: number_before(&output, "requests"),
        rate: number_before(&output, "Transfer/sec:"),
    }
}

/// Envoy multiplexes its calls over a connection for each of its workers.
fn h2load(address: SocketAddr, directory: &Path, in_flight: usize) -> Answered {
    let mut entry = Entry::default();
    (entry.key, entry.value) = ("remote_address".to_owned(), CLIENT.to_owned());
    let mut descriptor = RateLimitDescriptor::default();
    descriptor.entries.push(entry);
    let mut request = RateLimitRequest::default();
    (request.domain, request.descriptors) = ("edge".to_owned(), vec![descriptor]);
    let message = request.encode_to_vec();
    let body = directory.join("request.grpc");
    let length = (message.len() as u32).to_be_bytes();
    fs::write(&body, [&[0][..], &length, &message].concat()).unwrap();

    let connections = in_flight.min(4);
    let mut command = Command::new("h2load");
    command.args([
        "-D1",
        &format!("-c{connections}"),
        &format!("-m{}", in_flight / connections),
    ]);
    command.args([
        "-H",
        "content-type: application/grpc",
        "-H",
        "te: trailers",
        "-d",
    ]);
    let method = "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
    let output = host::output(command.arg(body).arg(format!("http://{address}/{method}")));
    // A gRPC error has status 200 too, but no body.
    assert!(!output.contains("(0) data"), "{output}");
    Answered {
        count: number_before(&output, "succeeded,"),
        rate: number_before(&output, "req/s,"),
    }
}

fn redis_benchmark(address: SocketAddr, hash: &str, connections: usize) -> Answered {
    let count = if connections == 1 { 20_000 } else { 100_000 };
    let mut command = Command::new("redis-benchmark");
    command.args(["-h", "127.0.0.1", "-p", &address.port().to_string(), "-q"]);
    command.args(["-c", &connections.to_string(), "-n", &count.to_string()]);
    let output = host::output(command.args(["evalsha", hash, "1", CLIENT, "1", "1000000000"]));
    Answered {
        count: count.into(),
        rate: number_before(&output, "requests"),
    }
}

fn number_before(text: &str, word: &str) -> f64 {
    let words: Vec<_> = text.split_whitespace().collect();
    let mut pairs = words.windows(2).filter(|pair| pair[1] == word);
    let number = pairs.find_map(|pair| pair[0].parse().ok());
    number.unwrap_or_else(|| panic!("no figure before {word:?} in {text}"))
}
