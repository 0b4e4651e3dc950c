//! The daemon and its peers, each in a process of its own, with limits that are never reached.

use std::convert::Infallible;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};

use driftgate_tests::{Cluster, free_address, wait_until};
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::Code;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_server::{
    RateLimitService, RateLimitServiceServer,
};
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use http_body_util::{BodyExt, Empty};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;

use crate::load::redis_command;

const NODE: &str = r#"
[envoy]
files = ["edge.yaml"]

[[policy]]
name = "api"
limit = "1000/s"

[[rule]]
policy = "api"
"#;

const DESCRIPTORS: &str = "{domain: edge, descriptors: [{key: remote_address, rate_limit: {unit: minute, requests_per_unit: 60000}}]}";

/// 1000/s with a burst of 1000. Answers whether it is allowed, what remains and the reset.
const GCRA: &str = "
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000
local due = math.max(tonumber(redis.call('GET', KEYS[1])) or now, now) + 1
if due - now > 1000 then return {0, 0, due - now} end
redis.call('SET', KEYS[1], due, 'PX', math.ceil(due - now))
return {1, 1000 - (due - now), due - now}";

/// `return` would skip `limit_req`, unless it is reached through a later phase, as here.
const NGINX: &str = "
daemon off; master_process off; pid pid; events {}
http {
    access_log off; keepalive_requests 1000000000;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    limit_req_zone $http_x_forwarded_for zone=api:10m rate=1000r/s;
    server {
        listen ADDRESS;
        location / { limit_req zone=api burst=1000 nodelay; try_files /none @allowed; }
        location @allowed { return 200; }
    }
}";

#[derive(Clone, Copy)]
pub struct Server {
    pub address: SocketAddr,
    pub pid: u32,
}

pub struct Servers {
    pub daemon: Server,
    pub daemon_grpc: Server,
    pub hyper: Server,
    pub tonic: Server,
    pub redis: Server,
    pub nginx: Server,
    /// The GCRA script's hash.
    pub script: String,
    _peers: Peers,
    _cluster: Cluster,
}

impl Servers {
    pub fn start() -> Self {
        let mut cluster = Cluster::builder(3, NODE).prepare();
        let directory = cluster.directory().to_owned();
        fs::write(directory.join("edge.yaml"), DESCRIPTORS).unwrap();
        let grpc = [(); 3].map(|()| free_address());
        for (node, address) in cluster.nodes.iter_mut().zip(grpc) {
            node.set_env("DRIFTGATE_ENVOY_LISTEN", address);
        }
        cluster.start_all();
        let daemon = Server {
            address: cluster.nodes[0].http,
            pid: cluster.nodes[0].pid().unwrap(),
        };

        let mut peers = Peers(Vec::new());
        let [hyper, tonic] = ["hyper", "tonic"].map(|kind| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            let address = free_address();
            peers.start(address, command.args([kind, &address.to_string()]))
        });

        let address = free_address();
        let mut command = Command::new("redis-server");
        command.args([
            "--bind",
            "127.0.0.1",
            "--save",
            "",
            "--port",
            &address.port().to_string(),
        ]);
        let redis = peers.start(address, command.current_dir(&directory));

        let address = free_address();
        fs::write(
            directory.join("nginx.conf"),
            NGINX.replace("ADDRESS", &address.to_string()),
        )
        .unwrap();
        let mut command = Command::new("nginx");
        command.args(["-p", ".", "-c", "nginx.conf", "-e", "stderr"]);
        let nginx = peers.start(address, command.current_dir(&directory));

        Self {
            daemon,
            daemon_grpc: Server {
                address: grpc[0],
                ..daemon
            },
            hyper,
            tonic,
            redis,
            nginx,
            script: load_script(redis.address),
            _peers: peers,
            _cluster: cluster,
        }
    }
}

struct Peers(Vec<Child>);

impl Peers {
    fn start(&mut self, address: SocketAddr, command: &mut Command) -> Server {
        let child = command.stdout(Stdio::null()).spawn();
        let pid = self
            .0
            .push_mut(child.unwrap_or_else(|error| panic!("{command:?}: {error}")))
            .id();
        wait_until("the peer listens", || TcpStream::connect(address).is_ok());
        Server { address, pid }
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

fn load_script(redis: SocketAddr) -> String {
    let mut stream = TcpStream::connect(redis).unwrap();
    stream
        .write_all(redis_command(&["SCRIPT", "LOAD", GCRA]).as_bytes())
        .unwrap();
    BufReader::new(stream).lines().nth(1).unwrap().unwrap()
}

/// Serves for good if this process was started as one of the empty handlers.
pub fn act_as_empty_handler() -> bool {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [kind, address] if kind == "hyper" => empty_hyper(address.parse().unwrap()),
        [kind, address] if kind == "tonic" => empty_tonic(address.parse().unwrap()),
        _ => return false,
    }
    true
}

#[tokio::main]
async fn empty_hyper(address: SocketAddr) {
    let listener = tokio::net::TcpListener::bind(address).await.unwrap();
    let handler = hyper::service::service_fn(|request: hyper::Request<Incoming>| async {
        let _ = request.into_body().collect().await;
        Ok::<_, Infallible>(hyper::Response::new(Empty::<Bytes>::new()))
    });
    while let Ok((stream, _)) = listener.accept().await {
        stream.set_nodelay(true).unwrap();
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), handler));
    }
}

struct AllowAll;

#[tonic::async_trait]
impl RateLimitService for AllowAll {
    async fn should_rate_limit(
        &self,
        _: tonic::Request<RateLimitRequest>,
    ) -> tonic::Result<tonic::Response<RateLimitResponse>> {
        let mut response = RateLimitResponse::default();
        response.set_overall_code(Code::Ok);
        Ok(response.into())
    }
}

#[tokio::main]
async fn empty_tonic(address: SocketAddr) {
    let service = RateLimitServiceServer::new(AllowAll);
    tonic::transport::Server::builder()
        .serve(address, service)
        .await
        .unwrap();
}
