//! Real gateways, each in front of two real nodes.

mod application;
mod process;

use std::fs;
use std::net::SocketAddr;

use driftgate_tests::{Cluster, free_address};
use serde_json::Value;

use self::application::Application;
use self::process::{Gateway, Kind};
use crate::support::*;

const RULES: &str = r#"
stamp = "issue"

[[policy]]
name = "api"
limit = "6/day"
overshoot = 0
max_wait = "5s"

[[policy]]
name = "probe"
limit = "1/3s"
burst = 3

[[policy]]
name = "uploads"
limit = "100/day"
max_wait = "5s"

[[rule]]
policy = "api"
path = "/api/**"

[[rule]]
policy = "probe"
path = "/probe"

[[rule]]
policy = "uploads"
method = ["POST"]
host = "files.test"
key = "bearer"
bytes_per_token = 10
"#;

const DESCRIPTORS: &str = "
domain: edge
descriptors:
  - key: remote_address
    descriptors:
      - { key: path, value: /api/*, share_threshold: true, rate_limit: { unit: year, requests_per_unit: 6 } }
      - { key: path, value: /probe*, share_threshold: true, rate_limit: { unit: second, requests_per_unit: 1 } }
";

const BY_PATH: (&str, &str) = (
    "- remote_address: {}",
    "[remote_address: {}, request_headers: { header_name: ':path', descriptor_key: path }]",
);

/// Two nodes with a check token, each behind a gateway of its own.
struct Fleet {
    gateways: Vec<Gateway>,
    application: Application,
    cluster: Cluster,
}

impl Fleet {
    fn start(kind: Kind, edits: &[(&str, &str)]) -> Self {
        let mut edits = [
            edits,
            &[("# With a check token: ", ""), ("TOKEN", CHECK_TOKEN)],
        ]
        .concat();
        let toml = if kind == Kind::Envoy {
            edits.extend([BY_PATH, (" timeout: 1s", " timeout: 10s")]);
            "[envoy]\nfiles = [\"edge.yaml\"]\novershoot = 0\nmax_wait = \"5s\"\n"
        } else {
            RULES
        };
        let mut cluster = Cluster::builder(2, toml).prepare();
        fs::write(cluster.directory().join("edge.yaml"), DESCRIPTORS).unwrap();
        let mut daemons: Vec<SocketAddr> = Vec::new();
        for node in &mut cluster.nodes {
            node.set_env("DRIFTGATE_CHECK_TOKEN", CHECK_TOKEN);
            if kind == Kind::Envoy {
                node.set_env("DRIFTGATE_ENVOY_LISTEN", daemons.push_mut(free_address()));
            } else {
                daemons.push(node.http);
            }
        }
        cluster.start_all();
        let application = Application::start();
        let start = |daemon| Gateway::start(kind, daemon, application.address, &edits);
        Self {
            gateways: daemons.into_iter().map(start).collect(),
            application,
            cluster,
        }
    }

    fn charged(&self) -> u64 {
        let statuses = self.cluster.nodes.iter().map(|node| node.status());
        let policies = statuses.flat_map(|status| status["policies"].as_array().unwrap().clone());
        policies
            .map(|policy| policy["allowed"].as_u64().unwrap())
            .sum()
    }
}

/// One limit over both gateways, whatever the client claims, and a refusal that it can act on.
fn shares_one_limit(kind: Kind, fleet: &Fleet) {
    let served_before = fleet.application.served();
    for (turn, gateway) in fleet.gateways.iter().cycle().take(12).enumerate() {
        let address = format!("192.0.2.{turn}");
        let claims = [
            ("x-forwarded-for", &*address),
            ("x-forwarded-uri", "/free"),
            ("x-forwarded-method", "OPTIONS"),
            ("driftgate-token", "a guess"),
        ];
        let path = ["/api/a?cost=0&policy=probe", "/free/../api/b", "//api/c"][turn % 3];
        let reply = request("POST", &gateway.url(path), &claims, "Payload");
        assert_eq!(
            reply.status,
            if turn < 6 { 200 } else { 429 },
            "turn {turn}: {reply:?}"
        );
        assert_eq!(reply.header("driftgate-stamp"), None);
        let has_quota = turn >= 6 || kind != Kind::Traefik;
        assert_eq!(
            reply.header("ratelimit-limit"),
            has_quota.then_some("6"),
            "{reply:?}"
        );
        assert_eq!(reply.header("ratelimit-policy").is_some(), has_quota);
        if turn < 6 {
            assert!(
                reply.body.starts_with("post /") && reply.body.ends_with("Payload"),
                "{reply:?}"
            );
            assert_eq!(
                reply.body.contains("driftgate-stamp: "),
                kind != Kind::Envoy,
                "{reply:?}"
            );
            assert!(!reply.body.contains(CHECK_TOKEN), "{reply:?}");
        } else {
            assert_eq!(
                reply.header("content-type"),
                Some("application/problem+json")
            );
            assert_eq!(reply.header("cache-control"), Some("no-store"));
            assert_eq!(reply.json()["code"], "rate_limit_exceeded");
            assert_eq!(
                reply.json()["retry_after"].to_string(),
                reply.header("retry-after").unwrap()
            );
        }
    }
    assert_eq!(fleet.application.served() - served_before, 6);
    assert_eq!(fleet.charged(), 6);

    let free = fleet.gateways[0].get("/free");
    assert_eq!(
        (free.status, free.header("ratelimit")),
        (200, None),
        "{free:?}"
    );
}

fn passes_the_probe(kind: Kind, fleet: &Fleet) {
    let probe = run(&mut driftgate(&[
        "probe",
        "--json",
        &fleet.gateways[0].url("/probe"),
    ]));
    let report: Value = serde_json::from_str(&probe.stdout).unwrap_or_else(|_| panic!("{probe:?}"));
    let checks = report["checks"].as_array().unwrap();
    let failed = checks.iter().filter(|check| check["result"] == "fail");
    let failed: Vec<_> = failed
        .map(|check| check["name"].as_str().unwrap())
        .collect();
    let expected: &[&str] = if kind == Kind::Traefik {
        &["three-field", "structured"]
    } else {
        &[]
    };
    assert_eq!(failed, expected, "{}", probe.stdout);
    let passed = |name| {
        checks
            .iter()
            .any(|check| check["name"] == name && check["result"] == "pass")
    };
    assert!(
        passed("problem-body") && passed("retry-on-time"),
        "{}",
        probe.stdout
    );
}

/// Rules see the client's method, host and credentials, and the true size of its body.
fn charges_by_size(kind: Kind, fleet: &Fleet) {
    let upload = |key: &str| {
        let bearer = format!("Bearer {key}");
        let headers = [
            ("host", "files.test"),
            ("authorization", &bearer),
            ("x-forwarded-content-length", "1"),
        ];
        request(
            "POST",
            &fleet.gateways[0].url("/"),
            &headers,
            &"x".repeat(400),
        )
        .status
    };
    // Traefik does not tell the size, and an unknown size costs the whole burst.
    let second = if kind == Kind::Traefik { 429 } else { 200 };
    assert_eq!(["a", "a", "a", "b"].map(upload), [200, second, 429, 200]);
}

/// As shipped it fails closed, and with `edit` it fails open.
fn fails_as_chosen(kind: Kind, edit: Option<(&str, &str)>) {
    let (application, nobody) = (Application::start(), free_address());
    let closed = Gateway::start(kind, nobody, application.address, &[]).get("/api/a");
    let status = if matches!(kind, Kind::Caddy | Kind::Haproxy) {
        503
    } else {
        500
    };
    assert!(
        closed.status == status && application.served() == 0,
        "{closed:?}"
    );
    if let Some(edit) = edit {
        let gateway = Gateway::start(kind, nobody, application.address, &[edit]);
        let open = request("POST", &gateway.url("/api/a"), &[], "Payload");
        assert!(
            open.status == 200 && open.body.starts_with("post /api/a "),
            "{open:?}"
        );
        assert!(open.body.ends_with("Payload"), "{open:?}");
    }
}

const FAIL_OPEN: (&str, &str) = ("# To fail open: ", "");

fn forward_auth(kind: Kind, fail_open: Option<(&str, &str)>) {
    // Failing open must change nothing while the daemon is up.
    let fleet = Fleet::start(kind, fail_open.as_slice());
    shares_one_limit(kind, &fleet);
    charges_by_size(kind, &fleet);
    passes_the_probe(kind, &fleet);

    // Nor may a client get through by making its check fail.
    let names: Vec<_> = (0..150).map(|n| format!("x-{n}")).collect();
    let many: Vec<_> = names.iter().map(|name| (name.as_str(), "x")).collect();
    let cookies = [15_000, 30_000, 70_000].map(|length| "x".repeat(length));
    let large = cookies
        .iter()
        .map(|cookie| vec![("cookie", cookie.as_str())]);
    for headers in large.chain([many]) {
        let reply = try_request("GET", &fleet.gateways[0].url("/api/a"), &headers, "");
        assert!(
            !reply.is_ok_and(|reply| reply.status == 200),
            "{:.80}",
            format!("{headers:?}")
        );
    }
    fails_as_chosen(kind, fail_open);
}

#[test]
#[ignore = "needs nginx"]
fn nginx() {
    forward_auth(Kind::Nginx, Some(FAIL_OPEN));
}

#[test]
#[ignore = "needs nginx"]
fn nginx_charges_once_over_an_internal_redirect() {
    let redirect = (
        "location / {",
        "location / { try_files /none @next; } location @next {",
    );
    shares_one_limit(Kind::Nginx, &Fleet::start(Kind::Nginx, &[redirect]));
}

#[test]
#[ignore = "needs caddy"]
fn caddy() {
    forward_auth(Kind::Caddy, Some(FAIL_OPEN));
}

#[test]
#[ignore = "needs traefik"]
fn traefik() {
    forward_auth(Kind::Traefik, None);
}

#[test]
#[ignore = "needs haproxy"]
fn haproxy() {
    forward_auth(Kind::Haproxy, Some(FAIL_OPEN));
}

#[test]
#[ignore = "needs envoy"]
fn envoy() {
    let fleet = Fleet::start(Kind::Envoy, &[]);
    shares_one_limit(Kind::Envoy, &fleet);
    passes_the_probe(Kind::Envoy, &fleet);
    fails_as_chosen(Kind::Envoy, Some(("failure_mode_deny: true", "")));
}
