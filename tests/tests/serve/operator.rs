//! The operator's commands.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use driftgate_tests::{Cluster, Daemon, free_address, wait_until};
use serde_json::{Value, json};

use crate::support::*;

const SECRET_KEY: &str = "sk-live-0123456789abcdef";

fn cluster(size: usize, cluster_keys: &str) -> Cluster {
    let toml = format!("[serve]\noperator_token_file = \"token\"\n{API}max_wait = \"5s\"\n");
    let mut cluster = Cluster::builder(size, &toml)
        .cluster_keys(cluster_keys)
        .prepare();
    fs::write(cluster.directory().join("token"), OPERATOR_TOKEN).unwrap();
    cluster.start_all();
    cluster
}

fn operate(node: &Daemon, args: &[&str]) -> Command {
    let mut command = driftgate(args);
    command.arg("--config").arg(node.config_path());
    command
}

#[test]
fn a_key_that_is_reset_on_one_node_has_its_quota_back_on_another() {
    let cluster = cluster(2, "");
    let [spent_on, reset_on] = &cluster.nodes[..] else {
        unreachable!()
    };
    let whole = json!({ "policy": "api", "key": SECRET_KEY, "cost": 5 });
    assert_eq!(spent_on.post("/v1/check", &whole).status, 200);
    wait_until(
        "the other node sees the spend, and any loan is back",
        || {
            let report = succeed(&mut operate(
                reset_on,
                &["inspect", "api", SECRET_KEY, "--json"],
            ));
            let quota = &serde_json::from_str::<Value>(&report).unwrap()["quotas"][0];
            quota["remaining"] == 0 && quota["lent"] == 0.0
        },
    );
    assert!(succeed(&mut operate(reset_on, &["inspect", "api", SECRET_KEY])).contains("Remaining"));

    succeed(&mut operate(reset_on, &["reset", "api", SECRET_KEY]));
    wait_until("the quota is back", || {
        spent_on.post("/v1/check", &whole).status == 200
    });
    assert!(!reset_on.log().contains(SECRET_KEY));
}

#[test]
fn a_dead_member_that_is_forgotten_on_one_node_is_gone_from_all() {
    let mut cluster = cluster(3, "on_partition = \"hold\"\nfailover_after = \"3s\"");
    let name = cluster.nodes[2].quic.to_string();
    let too_early = run(&mut operate(&cluster.nodes[0], &["forget", &name]));
    assert_eq!(too_early.code, 2, "a live member stays");

    cluster.nodes[2].kill();
    let survivors = &cluster.nodes[..2];
    let silent = |node: &Daemon| node.status()["silent"].as_array().unwrap().len();
    wait_until("it is silent", || {
        survivors.iter().all(|node| silent(node) == 1)
    });
    let status = run(&mut operate(&survivors[0], &["status", "--check"]));
    assert!(
        status.code == 1 && status.stdout.contains("is degraded"),
        "{status:?}"
    );

    wait_until("it can be forgotten", || {
        run(&mut operate(&survivors[0], &["forget", &name])).code == 0
    });
    wait_until("it is gone", || {
        survivors.iter().all(|node| silent(node) == 0)
    });
}

#[test]
fn operator_actions_are_off_without_a_token_and_refuse_a_wrong_one() {
    let mut node = Lone::start(API);
    let url = node.url();
    let reset = |token: &str| {
        run(driftgate(&["reset", "api", "k", "--url", &url]).env("DRIFTGATE_OPERATOR_TOKEN", token))
    };
    assert!(reset(OPERATOR_TOKEN).stderr.contains("operator_token_file"));

    node.kill();
    node.set_env("DRIFTGATE_OPERATOR_TOKEN", OPERATOR_TOKEN);
    node.start();
    node.check("api", "k");
    let wrong = reset("not-the-operator-token");
    assert!(
        wrong.code == 2 && wrong.stderr.contains("does not accept"),
        "{wrong:?}"
    );
    let mut status = driftgate(&["status", &url]);
    assert_eq!(
        run(status.env("DRIFTGATE_OPERATOR_TOKEN", CHECK_TOKEN)).code,
        2
    );
    for action in ["inspect", "reset", "forget"] {
        assert_eq!(
            node.post(&format!("/v1/operator/{action}"), &json!({}))
                .status,
            401
        );
    }
    assert_eq!(node.check("api", "k").json()["remaining"], 3);
    assert_eq!(reset(OPERATOR_TOKEN).code, 0);
    assert_eq!(node.check("api", "k").json()["remaining"], 4);
}

#[test]
fn a_refused_key_is_shown_whole_only_with_the_token() {
    let mut node = Lone::prepare(API);
    node.set_env("DRIFTGATE_OPERATOR_TOKEN", OPERATOR_TOKEN);
    node.set_env("DRIFTGATE_LOG", "driftgate=trace");
    node.start();
    wait_until("the key is listed", || {
        node.check("api", SECRET_KEY);
        node.status()["most_refused"][0].is_object()
    });

    let mut status = driftgate(&["status", "--url", &node.url()]);
    let public = ["/", "/v1/status", "/metrics"].map(|path| node.get(path).body);
    for text in public.into_iter().chain([succeed(&mut status), node.log()]) {
        assert!(!text.contains(SECRET_KEY), "{text}");
    }
    assert!(succeed(status.env("DRIFTGATE_OPERATOR_TOKEN", OPERATOR_TOKEN)).contains(SECRET_KEY));
}

#[test]
fn a_watch_prints_new_readings_until_its_reader_leaves() {
    let node = Lone::start(API);
    let mut command = driftgate(&[
        "status",
        "--watch",
        "--json",
        "--url",
        &node.http.to_string(),
    ]);
    let mut watch = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut readings = BufReader::new(watch.stdout.take().unwrap())
        .lines()
        .map(|line| {
            serde_json::from_str::<Value>(&line.unwrap()).unwrap()["policies"][0]["allowed"].clone()
        });
    assert_eq!(readings.next().unwrap(), 0);
    node.check("api", "k");
    assert!(readings.take(60).any(|allowed| allowed == 1));
    assert!(watch.wait().unwrap().success());
}

#[test]
fn status_says_where_no_node_answers() {
    let address = free_address().to_string();
    let status = run(&mut driftgate(&["status", &address]));
    assert!(
        status.code == 2 && status.stderr.contains(&address),
        "{status:?}"
    );
}
