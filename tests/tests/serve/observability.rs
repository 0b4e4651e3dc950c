//! Metrics, alerts, the dashboard, the page and logs.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;

use driftgate_tests::{Cluster, Daemon, wait_until};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// Two nodes that have allowed and refused.
fn busy_cluster() -> Cluster {
    let cluster = Cluster::start(2, API);
    for node in cluster.nodes.iter().cycle().take(8) {
        node.check("api", "alice");
    }
    wait_until("the peer is measured", || {
        cluster.nodes[0]
            .get("/metrics")
            .body
            .contains("driftgate_view_lag_seconds{")
    });
    cluster
}

fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(&deployed("grafana/dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let fill = |query: &str| {
        query
            .replace("$instance", ".*")
            .replace("$__rate_interval", "5m")
    };
    targets
        .map(|target| fill(target["expr"].as_str().unwrap()))
        .collect()
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words
        .filter(|word| word.starts_with("driftgate_"))
        .collect()
}

#[test]
fn the_alerts_and_the_dashboard_name_only_metrics_that_exist() {
    let metrics = busy_cluster().nodes[0].get("/metrics").body;
    let samples: Vec<_> = metrics
        .lines()
        .filter(|line| !line.starts_with('#'))
        .collect();
    let samples = samples.join("\n");
    let real = metric_names(&samples);
    for file in ["prometheus/alerts.yaml", "grafana/dashboard.json"] {
        let text = deployed(file);
        let used = metric_names(&text);
        assert!(
            used.len() > 5 && used.is_subset(&real),
            "{file}: {:?}",
            used.difference(&real)
        );
    }
}

/// Has promtool evaluate `queries` over 20 minutes of `node`'s present metrics, in which each
/// counter that is above zero keeps rising. Each must give the number that it is paired with.
fn evaluate(node: &Daemon, queries: impl IntoIterator<Item = (String, u64)>) {
    let metrics = node.get("/metrics").body;
    let samples = metrics
        .lines()
        .filter(|line| line.starts_with("driftgate_"));
    let series = samples.map(|sample| {
        let (series, value) = sample.rsplit_once(' ').unwrap();
        let (name, labels) = series.split_once('{').unwrap_or((series, "}"));
        let rises = ["_total", "_count", "_bucket"].iter().any(|end| name.ends_with(end));
        let step = if rises { value } else { "0" };
        json!({ "series": format!("{name}{{instance=\"a\",{labels}"), "values": format!("{value}+{step}x20") })
    });
    let tests = queries.into_iter().map(|(query, value)| {
        json!({ "expr": query, "eval_time": "20m", "exp_samples": [{ "labels": "{}", "value": value }] })
    });
    let file = json!({
        "rule_files": [in_repository("deploy/prometheus/alerts.yaml")],
        "tests": [{
            "interval": "1m",
            "input_series": series.collect::<Vec<_>>(),
            "promql_expr_test": tests.collect::<Vec<_>>(),
        }],
    });
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("test.yaml");
    fs::write(&path, file.to_string()).unwrap();
    succeed(Command::new("promtool").args(["test", "rules"]).arg(path));
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics_and_every_panel_has_data() {
    let cluster = busy_cluster();
    let path = cluster.directory().join("metrics");
    fs::write(&path, cluster.nodes[0].get("/metrics").body).unwrap();
    succeed(
        Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(File::open(path).unwrap()),
    );

    let has_data = |query| (format!("count({query}) > bool 0"), 1);
    evaluate(
        &cluster.nodes[0],
        dashboard_queries().into_iter().map(has_data),
    );
}

#[test]
#[ignore = "needs promtool"]
fn alerts_are_quiet_for_a_healthy_node_and_fire_for_a_troubled_one() {
    let firing = |name: &str| {
        format!("count(ALERTS{{alertname=~\"Driftgate{name}\",alertstate=\"firing\"}})")
    };
    succeed(
        Command::new("promtool")
            .args(["check", "rules"])
            .arg(in_repository("deploy/prometheus/alerts.yaml")),
    );
    let mut cluster = Cluster::builder(3, API)
        .cluster_keys("failover_after = \"3s\"")
        .start();
    wait_until("it is well", || {
        cluster.nodes[0].status()["degraded"] == json!([])
    });
    evaluate(
        &cluster.nodes[0],
        [(format!("absent({})", firing(".*")), 1)],
    );

    cluster.nodes[1..].iter_mut().for_each(Daemon::kill);
    let node = &cluster.nodes[0];
    fs::write(node.config_path(), "not TOML").unwrap();
    wait_until("it is troubled", || {
        node.members() == 1 && metric(node, r#"driftgate_degraded{code="reload_failed"}"#) == 1.0
    });
    let fires = |name| (format!("{} > bool 0", firing(name)), 1);
    evaluate(
        node,
        ["MajorityLost", "Degraded", "ConfigRejected"].map(fires),
    );
}

#[test]
#[ignore = "needs chromium"]
fn the_page_shows_the_cluster_in_a_browser_and_keeps_text_as_text() {
    let hostile = "<img src=x onerror=alert(1)>";
    let cluster = Cluster::start(
        2,
        &format!("[[policy]]\nname = \"{hostile}\"\nlimit = \"1/day\"\n"),
    );
    let node = &cluster.nodes[0];
    wait_until("a key is listed", || {
        node.check(hostile, "<script>alert(1)</script>");
        node.status()["most_refused"][0].is_object()
    });

    let mut chromium = Command::new("chromium");
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--no-proxy-server",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--dump-dom",
    ]);
    if rustix::process::geteuid().is_root() {
        chromium.arg("--no-sandbox");
    }
    chromium.arg(format!(
        "--user-data-dir={}/browser",
        cluster.directory().display()
    ));
    let page = succeed(chromium.arg(node.url()));

    for member in &cluster.nodes {
        assert!(
            page.contains(&format!("<td>{}</td>", member.quic)),
            "{page}"
        );
    }
    assert!(
        page.contains("<td>&lt;img src=x") && page.contains("Keys refused most"),
        "{page}"
    );
    assert!(page.contains(r#"http-equiv="refresh""#));
    assert!(
        !page.contains("<img") && !page.contains("<script"),
        "{page}"
    );
}

#[test]
fn json_logs_are_one_object_a_line() {
    let mut node = Lone::prepare(API);
    node.set_env("DRIFTGATE_LOG_FORMAT", "json");
    node.set_env("DRIFTGATE_LOG", "info");
    node.start();
    node.terminate();
    let log = node.log();
    let lines: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(
        lines
            .iter()
            .any(|line| line["address"] == node.http.to_string()),
        "{log}"
    );
    assert_eq!(lines.last().unwrap()["message"], "stopped");
}
