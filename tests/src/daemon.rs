//! One `driftgate serve` process, and an HTTP client for it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    net::SocketAddr,
    ops::Deref,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use ureq::http::{HeaderMap, Response};

use crate::{binary, wait_until};

/// An HTTP response.
#[derive(Debug)]
pub struct Reply {
    /// The status code.
    pub status: u16,
    /// The headers.
    pub headers: HeaderMap,
    /// The body.
    pub body: String,
}

impl Reply {
    /// The value of a header.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The body, which must be JSON.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {}", self.body))
    }

    fn read(response: Result<Response<ureq::Body>, ureq::Error>) -> Result<Self, ureq::Error> {
        let (head, mut body) = response?.into_parts();
        Ok(Self {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.read_to_string()?,
        })
    }
}

/// A client of one node's HTTP API. It keeps its connections open.
#[derive(Clone)]
pub struct HttpClient {
    /// Where the node serves HTTP.
    pub http: SocketAddr,
    agent: ureq::Agent,
}

impl HttpClient {
    /// A client that gives up on a request after `timeout`.
    pub fn new(http: SocketAddr, timeout: Duration) -> Self {
        let agent = ureq::Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(timeout))
            .build()
            .into();
        Self { http, agent }
    }

    /// `http://host:port`.
    pub fn url(&self) -> String {
        format!("http://{}", self.http)
    }

    /// A GET to a node that may be down.
    pub fn try_get(&self, path: &str) -> Result<Reply, ureq::Error> {
        Reply::read(self.agent.get(self.url() + path).call())
    }

    /// A POST of JSON to a node that may be down.
    pub fn try_post(&self, path: &str, body: &Value) -> Result<Reply, ureq::Error> {
        let request = self.agent.post(self.url() + path);
        Reply::read(
            request
                .content_type("application/json")
                .send(body.to_string()),
        )
    }

    /// A GET that must get an answer.
    pub fn get(&self, path: &str) -> Reply {
        self.try_get(path).expect("an answer")
    }

    /// A POST of JSON that must get an answer.
    pub fn post(&self, path: &str, body: &Value) -> Reply {
        self.try_post(path, body).expect("an answer")
    }

    /// Charges one token through `/v1/check`.
    pub fn check(&self, policy: &str, key: &str) -> Reply {
        self.post("/v1/check", &json!({ "policy": policy, "key": key }))
    }

    /// Sends `checks` checks in a row, and counts those that are admitted.
    pub fn admitted(&self, policy: &str, key: &str, checks: usize) -> usize {
        let admitted = |_: &usize| {
            let reply = self.check(policy, key);
            assert!([200, 429].contains(&reply.status), "{reply:?}");
            reply.status == 200
        };
        (0..checks).filter(admitted).count()
    }

    /// The sum of the series in `/metrics` that start with `prefix`, if there are any.
    pub fn metric(&self, prefix: &str) -> Option<f64> {
        let metrics = self.get("/metrics").body;
        let series = metrics.lines().filter(|line| line.starts_with(prefix));
        let values = series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        values.reduce(|sum, value| sum + value)
    }

    /// `/v1/status`.
    pub fn status(&self) -> Value {
        self.get("/v1/status").json()
    }

    /// Whether the node is up and `/readyz` answers 200.
    pub fn is_ready(&self) -> bool {
        self.try_get("/readyz")
            .is_ok_and(|reply| reply.status == 200)
    }

    /// How many live members the node knows of, itself included.
    pub fn members(&self) -> usize {
        self.status()["members"].as_array().map_or(0, Vec::len)
    }
}

/// A `driftgate serve` process. Dropping it kills the process, and shows its log if a test failed.
pub struct Daemon {
    /// Where the node listens for its peers.
    pub quic: SocketAddr,
    /// The environment of its next start, such as `DRIFTGATE_CLUSTER_REGION`.
    pub env: BTreeMap<String, String>,
    client: HttpClient,
    config_path: PathBuf,
    child: Option<Child>,
}

impl Daemon {
    /// A node that is not yet started, whose file names these two addresses.
    pub fn new(config_path: PathBuf, http: SocketAddr, quic: SocketAddr) -> Self {
        Self {
            quic,
            env: BTreeMap::new(),
            client: HttpClient::new(http, Duration::from_secs(30)),
            config_path,
            child: None,
        }
    }

    /// The node's configuration file.
    pub fn config_path(&self) -> &Path {
        &self.config_path
    }

    /// Sets an environment variable for the next start.
    pub fn set_env(&mut self, name: &str, value: impl ToString) {
        self.env.insert(name.to_owned(), value.to_string());
    }

    /// Starts the process, without waiting for it.
    pub fn spawn(&mut self) {
        assert!(self.child.is_none(), "the node is running already");
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.log_path());
        let mut command = Command::new(binary());
        for (name, _) in std::env::vars_os() {
            if name.to_string_lossy().starts_with("DRIFTGATE_") && name != "DRIFTGATE_LOG" {
                command.env_remove(name);
            }
        }
        command
            .args(["serve", "--config"])
            .arg(&self.config_path)
            .envs(&self.env)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log.expect("a log file"));
        self.child = Some(command.spawn().expect("the binary starts"));
        // Connections to an earlier process are of no use.
        self.client = HttpClient::new(self.http, Duration::from_secs(30));
    }

    /// Starts the process, and waits until it is ready.
    pub fn start(&mut self) {
        self.spawn();
        self.wait_until_ready();
    }

    /// Waits until `/readyz` answers 200.
    pub fn wait_until_ready(&mut self) {
        wait_until("the node is ready", || {
            assert!(self.is_running(), "the node exited");
            self.is_ready()
        });
    }

    /// Whether the process has been started and has not ended.
    pub fn is_running(&mut self) -> bool {
        let child = self.child.as_mut();
        child.is_some_and(|child| matches!(child.try_wait(), Ok(None)))
    }

    /// The id of the process, if it has been started.
    pub fn pid(&self) -> Option<u32> {
        self.child.as_ref().map(Child::id)
    }

    /// Sends the process a signal.
    pub fn signal(&self, signal: Signal) {
        let child = self.child.as_ref().expect("a running node");
        kill_process(Pid::from_child(child), signal).expect("the signal is sent");
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            // Either fails only if the process is gone already.
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Sends SIGTERM and waits for the exit.
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait_for_exit()
    }

    /// Waits until the process ends.
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_until("the node exits", || !self.is_running());
        let mut child = self.child.take().expect("a started node");
        child.wait().expect("an exit status")
    }

    /// All that the node has logged, over every run.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    fn log_path(&self) -> PathBuf {
        self.config_path.with_extension("log")
    }
}

impl Deref for Daemon {
    type Target = HttpClient;

    fn deref(&self) -> &HttpClient {
        &self.client
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("--- log of the node on {}\n{}", self.quic, self.log());
        }
    }
}
