//! A real gateway on loopback, running the repository's own configuration.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::{Child, Command};

use driftgate_tests::{Reply, free_address, wait_until};
use tempfile::TempDir;

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Nginx,
    Caddy,
    Traefik,
    Haproxy,
    Envoy,
}

impl Kind {
    /// Its directory under `deploy`, and the command that runs it from there.
    fn launch(self) -> (&'static str, &'static [&'static str]) {
        match self {
            Self::Nginx => (
                "nginx",
                &[
                    "-p",
                    ".",
                    "-c",
                    "nginx.conf",
                    "-e",
                    "stderr",
                    "-g",
                    "daemon off; master_process off; pid pid;",
                ],
            ),
            Self::Caddy => ("caddy", &["run", "--config", "Caddyfile"]),
            Self::Traefik => ("traefik", &["--configFile=traefik.yaml"]),
            Self::Haproxy => ("haproxy", &["-db", "-f", "haproxy.cfg"]),
            Self::Envoy => (
                "envoy",
                &[
                    "-c",
                    "envoy.yaml",
                    "--disable-hot-restart",
                    "--concurrency",
                    "1",
                ],
            ),
        }
    }
}

/// Keeps nginx out of the system's directories.
const NGINX_PATHS: &str =
    "\nhttp { access_log off; client_body_temp_path temp; proxy_temp_path temp;
    fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;";

pub struct Gateway {
    address: SocketAddr,
    child: Child,
    directory: TempDir,
}

impl Gateway {
    /// `edits` are replacements in the configuration, each of which must apply.
    pub fn start(
        kind: Kind,
        daemon: SocketAddr,
        application: SocketAddr,
        edits: &[(&str, &str)],
    ) -> Self {
        let (program, args) = kind.launch();
        let (address, directory) = (free_address(), TempDir::new().unwrap());
        let ports = [
            ("8080", address),
            ("8429", daemon),
            ("8081", daemon),
            ("3000", application),
        ];
        let mut unused = edits.to_vec();
        for file in fs::read_dir(in_repository("deploy").join(program)).unwrap() {
            let file = file.unwrap();
            // Word by word, so that one port's replacement is not taken for another.
            let port = |word: &str| {
                let number = word.trim_end_matches(|c: char| !c.is_ascii_digit());
                let new = ports.iter().find(|(port, _)| *port == number);
                new.map_or(word.to_owned(), |(port, new)| {
                    word.replace(port, &new.port().to_string())
                })
            };
            let text = fs::read_to_string(file.path())
                .unwrap()
                .replace("\nhttp {", NGINX_PATHS);
            let mut text: String = text
                .split_inclusive(|c: char| !c.is_ascii_digit())
                .map(port)
                .collect();
            for (old, new) in edits {
                unused.retain(|(other, _)| other != old || !text.contains(old));
                text = text.replace(old, new);
            }
            fs::write(directory.path().join(file.file_name()), text).unwrap();
        }
        assert_eq!(unused, [], "edits that apply to no file");

        let log = File::create(directory.path().join("log")).unwrap();
        let child = Command::new(program)
            .args(args)
            .current_dir(directory.path())
            .env_clear()
            .env(
                "PATH",
                format!("{}:/usr/sbin", std::env::var("PATH").unwrap()),
            )
            .env("HOME", directory.path())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap_or_else(|error| panic!("{program}: {error}"));
        let mut gateway = Self {
            address,
            child,
            directory,
        };
        // Traefik answers 404 until it has read its routes.
        wait_until("the gateway is up", || {
            assert!(
                gateway.child.try_wait().unwrap().is_none(),
                "{program} exited"
            );
            try_request("GET", &gateway.url("/up"), &[], "").is_ok_and(|reply| reply.status != 404)
        });
        gateway
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn get(&self, path: &str) -> Reply {
        request("GET", &self.url(path), &[], "")
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = fs::read_to_string(self.directory.path().join("log"));
            eprintln!(
                "--- log of the gateway on {}\n{}",
                self.address,
                log.unwrap_or_default()
            );
        }
    }
}
