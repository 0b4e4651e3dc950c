//! The servers that the daemon is compared with, on loopback.

use std::convert::Infallible;
use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};

use driftgate_tests::{free_address, wait_until};
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_server::{
    RateLimitService, RateLimitServiceServer,
};
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;

use crate::support::child::{self, Process, Role};
use crate::support::host;

/// GCRA on the server's clock, in microseconds. It answers whether the request is allowed, what
/// remains and when to retry, as the daemon does.
const GCRA: &str = "
local interval, burst = tonumber(ARGV[1]), tonumber(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
local full_at = math.max(tonumber(redis.call('GET', KEYS[1])) or now, now) + interval
local spare = burst * interval - (full_at - now)
if spare < 0 then return {0, 0, -spare} end
redis.call('SET', KEYS[1], full_at, 'PX', math.ceil((full_at - now) / 1000) + 1000)
return {1, math.floor(spare / interval), 0}";

pub struct Server {
    pub address: SocketAddr,
    process: Process,
}

impl Server {
    fn start(command: &mut Command, address: SocketAddr) -> Self {
        let child = command.stdout(Stdio::null()).spawn();
        let process = Process(child.unwrap_or_else(|error| panic!("{command:?}: {error}")));
        wait_until("the server listens", || TcpStream::connect(address).is_ok());
        Self { address, process }
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }
}

/// Redis without persistence, and the hash of the loaded script.
pub fn redis(directory: &Path) -> (Server, String) {
    let address = free_address();
    let port = address.port().to_string();
    let mut command = Command::new("redis-server");
    command.current_dir(directory);
    command.args([
        "--bind",
        "127.0.0.1",
        "--port",
        &port,
        "--save",
        "",
        "--appendonly",
        "no",
    ]);
    let server = Server::start(&mut command, address);
    let load = ["-h", "127.0.0.1", "-p", &port, "script", "load", GCRA];
    let hash = host::output(Command::new("redis-cli").args(load));
    (server, hash.trim().to_owned())
}

/// One nginx process with no log. `return` would skip `limit_req`, so it answers with `empty_gif`.
pub fn nginx(directory: &Path) -> Server {
    let address = free_address();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr;
         events {{}}
         http {{
             {temporary}
             access_log off; keepalive_requests 1000000000;
             limit_req_zone $http_x_forwarded_for zone=api:10m rate=10000000r/s;
             server {{
                 listen {address};
                 location / {{ limit_req zone=api burst=1000000 nodelay; empty_gif; }}
             }}
         }}"
    );
    fs::write(directory.join("nginx.conf"), config).unwrap();
    let mut command = Command::new("nginx");
    command
        .arg("-p")
        .arg(directory)
        .args(["-c", "nginx.conf", "-e", "stderr"]);
    Server::start(&mut command, address)
}

/// Serves an empty hyper handler on the first address, and an empty tonic one on the second.
pub const EMPTY_HANDLERS: Role = Role {
    name: "empty-handlers",
    run: serve_nothing,
};

struct Empty;

#[tonic::async_trait]
impl RateLimitService for Empty {
    async fn should_rate_limit(
        &self,
        _: tonic::Request<RateLimitRequest>,
    ) -> tonic::Result<tonic::Response<RateLimitResponse>> {
        Ok(RateLimitResponse::default().into())
    }
}

/// Both are served as the daemon's are: straight on hyper, which is faster than tonic's own server.
#[tokio::main(flavor = "current_thread")]
async fn serve_nothing() {
    let [http, grpc]: [SocketAddr; 2] = child::receive();
    let http = accept(http, |stream| {
        let answer = |_| async { Ok::<_, Infallible>(hyper::Response::new(String::new())) };
        let mut builder = http1::Builder::new();
        tokio::spawn(
            builder
                .writev(false)
                .serve_connection(stream, service_fn(answer)),
        );
    });
    let grpc = accept(grpc, |stream| {
        let service = TowerToHyperService::new(RateLimitServiceServer::new(Empty));
        tokio::spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service));
    });
    tokio::join!(http, grpc);
}

async fn accept(address: SocketAddr, serve: impl Fn(TokioIo<tokio::net::TcpStream>)) {
    let listener = TcpListener::bind(address).await.unwrap();
    while let Ok((stream, _)) = listener.accept().await {
        stream.set_nodelay(true).unwrap();
        serve(TokioIo::new(stream));
    }
}
