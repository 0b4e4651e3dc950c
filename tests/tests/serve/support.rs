use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;

use driftgate_tests::{Daemon, Reply, binary, free_address};
use tempfile::TempDir;

pub const OPERATOR_TOKEN: &str = "operator-token-for-tests";
pub const CHECK_TOKEN: &str = "check-token-for-tests";

/// Slow enough that nothing refills during a test.
pub const API: &str = "[[policy]]\nname = \"api\"\nlimit = \"5/day\"\n";

/// A daemon with no cluster, in a directory of its own.
pub struct Lone {
    daemon: Daemon,
    pub directory: TempDir,
}

impl Lone {
    pub fn start(toml: &str) -> Self {
        let mut lone = Self::prepare(toml);
        lone.start();
        lone
    }

    pub fn prepare(toml: &str) -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join("driftgate.toml");
        let daemon = Daemon::new(path, free_address(), free_address());
        let lone = Self { daemon, directory };
        lone.write("driftgate.toml", &lone.config(toml));
        lone
    }

    pub fn config(&self, toml: &str) -> String {
        format!("[http]\nlisten = \"{}\"\n{toml}", self.http)
    }

    pub fn write(&self, name: &str, text: &str) {
        let path = self.directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}

impl Deref for Lone {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.daemon
    }
}

impl DerefMut for Lone {
    fn deref_mut(&mut self) -> &mut Daemon {
        &mut self.daemon
    }
}

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

pub fn deployed(path: &str) -> String {
    fs::read_to_string(in_repository("deploy").join(path)).unwrap()
}

pub fn try_request(
    method: &str,
    url: &str,
    headers: &[(&str, &str)],
    body: &str,
) -> Result<Reply, ureq::Error> {
    let agent: ureq::Agent = ureq::Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false)
        .timeout_global(Some(Duration::from_secs(30)))
        .build()
        .into();
    let mut request = ureq::http::Request::builder().method(method).uri(url);
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    let response = match method {
        "GET" => agent.run(request.body(())?),
        _ => agent.run(request.body(body)?),
    };
    let (head, mut body) = response?.into_parts();
    let (status, headers) = (head.status.as_u16(), head.headers);
    Ok(Reply {
        status,
        headers,
        body: body.read_to_string()?,
    })
}

pub fn request(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> Reply {
    try_request(method, url, headers, body).unwrap()
}

/// Connects and sends `bytes`, which need not be a whole request.
pub fn send_raw(to: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(to).unwrap();
    stream
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    // The server may close before it has read everything.
    let _ = stream.write_all(bytes);
    stream
}

/// What the server sends before it closes or resets the connection, which it must.
pub fn until_closed(mut stream: impl Read) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command) -> Ran {
    let output = command.output();
    let Output {
        status,
        stdout,
        stderr,
    } = output.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    Ran {
        code: status.code().unwrap_or(-1),
        stdout: String::from_utf8_lossy(&stdout).into_owned(),
        stderr: String::from_utf8_lossy(&stderr).into_owned(),
    }
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let ran = run(command);
    assert_eq!(ran.code, 0, "{command:?}\n{}\n{}", ran.stdout, ran.stderr);
    ran.stdout
}

pub fn driftgate(args: &[&str]) -> Command {
    let mut command = Command::new(binary());
    command.env_clear().args(args);
    command
}

/// The value of one series in `/metrics`.
pub fn metric(node: &Daemon, series: &str) -> f64 {
    let metrics = node.get("/metrics").body;
    let value = metrics
        .lines()
        .find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value
        .unwrap_or_else(|| panic!("no {series} in {metrics}"))
        .parse()
        .unwrap()
}
