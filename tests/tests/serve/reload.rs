//! Live changes.

use std::fs;
use std::os::unix::fs::symlink;

use driftgate_tests::{Cluster, Daemon, Signal, wait_until};
use serde_json::json;

use crate::support::*;

fn policy(limit: u64) -> String {
    format!("[[policy]]\nname = \"api\"\nlimit = \"{limit}/year\"\n")
}

fn wait_for_limit(node: &Daemon, limit: u64) {
    wait_until("the new limit is in force", || {
        node.status()["policies"][0]["burst"] == limit
    });
}

fn remaining(node: &Daemon) -> String {
    let peek = node.post("/v1/peek", &json!({ "policy": "api", "key": "k" }));
    peek.header("ratelimit-remaining").unwrap().to_owned()
}

#[test]
fn a_changed_limit_keeps_what_was_spent() {
    for (limit, left) in [(200, "120"), (50, "0")] {
        let node = Lone::start(&policy(100));
        node.post(
            "/v1/check",
            &json!({ "policy": "api", "key": "k", "cost": 80 }),
        );
        node.write("driftgate.toml", &node.config(&policy(limit)));
        wait_for_limit(&node, limit);
        assert_eq!(remaining(&node), left);
    }
}

#[test]
fn sighup_reloads_an_unchanged_file_and_keeps_what_was_spent() {
    let node = Lone::start(&policy(100));
    node.post(
        "/v1/check",
        &json!({ "policy": "api", "key": "k", "cost": 80 }),
    );
    node.signal(Signal::HUP);
    wait_until("it has reloaded", || node.log().contains("reloaded"));
    assert_eq!(remaining(&node), "20");
}

#[test]
fn a_removed_policy_is_gone() {
    let node = Lone::start(&(policy(100) + &policy(100).replace("api", "old")));
    assert_eq!(node.check("old", "k").status, 200);
    node.write("driftgate.toml", &node.config(&policy(100)));
    wait_until("it is unknown", || node.check("old", "k").status == 404);
    wait_until("it is not listed", || {
        node.status()["policies"][1].is_null()
    });
}

#[test]
fn a_swapped_symlink_is_noticed() {
    let mut node = Lone::prepare("");
    let directory = node.directory.path().to_owned();
    node.write("..1/driftgate.toml", &node.config(&policy(100)));
    node.write("..2/driftgate.toml", &node.config(&policy(200)));
    fs::remove_file(node.config_path()).unwrap();
    symlink("..1", directory.join("..data")).unwrap();
    symlink("..data/driftgate.toml", node.config_path()).unwrap();
    node.start();

    symlink("..2", directory.join("..data_tmp")).unwrap();
    fs::rename(directory.join("..data_tmp"), directory.join("..data")).unwrap();
    wait_for_limit(&node, 200);
}

#[test]
fn a_bad_file_leaves_the_old_one_in_force_and_says_why() {
    let node = Lone::start(&policy(100));
    node.check("api", "k");
    for (text, why) in [
        (node.config(&(policy(200) + "brust = 1\n")), "line 6"),
        (String::new(), "limits nothing"),
    ] {
        node.write("driftgate.toml", &text);
        wait_until("the log says why", || node.log().contains(why));
        assert_eq!(node.status()["degraded"][0]["code"], "reload_failed");
        assert_eq!(
            metric(&node, r#"driftgate_degraded{code="reload_failed"}"#),
            1.0
        );
        assert_eq!(remaining(&node), "99");
    }
    node.write("driftgate.toml", &node.config(&policy(200)));
    wait_until("it is well again", || {
        node.status()["degraded"] == json!([])
    });
    assert_eq!(remaining(&node), "199");
}

#[test]
fn new_policies_rules_and_tokens_take_effect_and_a_new_address_asks_for_a_restart() {
    let node = Lone::start(&policy(100));
    let rule = "[[rule]]\npolicy = \"api\"\ncost = 10\n";
    let more = "[[policy]]\nname = \"more\"\nlimit = \"1/s\"\n";
    let serve = "[serve]\nsocket = \"api.sock\"\ncheck_token_file = \"token\"\n";
    node.write(
        "driftgate.toml",
        &node.config(&format!("{serve}{}{more}{rule}", policy(100))),
    );
    wait_until("the missing token is reported", || {
        node.log().contains("cannot read the token")
    });
    node.write("token", CHECK_TOKEN);
    wait_until("a restart is asked for", || {
        node.log().contains("serve.socket")
    });

    assert_eq!(node.check("more", "k").status, 401);
    let headers = [
        ("driftgate-token", CHECK_TOKEN),
        ("x-forwarded-method", "GET"),
        ("x-forwarded-uri", "/"),
        ("x-forwarded-for", "192.0.2.1"),
    ];
    let check = request(
        "POST",
        &(node.url() + "/v1/check"),
        &headers,
        r#"{"policy":"more","key":"k"}"#,
    );
    assert_eq!(check.status, 200);
    let forwarded = request("GET", &(node.url() + "/v1/forward-auth"), &headers, "");
    assert_eq!(forwarded.header("ratelimit-remaining"), Some("90"));
}

#[test]
fn status_shows_a_member_whose_policies_differ_until_the_rollout_ends() {
    let cluster = Cluster::start(2, &policy(100));
    let raise = |node: &Daemon| {
        let text = fs::read_to_string(node.config_path()).unwrap();
        fs::write(node.config_path(), text.replace("100/year", "200/year")).unwrap();
    };
    let differs = || {
        run(&mut driftgate(&[
            "status",
            "--url",
            &cluster.nodes[1].url(),
        ]))
        .stdout
        .contains(", policies differ")
    };
    raise(&cluster.nodes[0]);
    wait_until("the difference shows", differs);
    raise(&cluster.nodes[1]);
    wait_until("the difference is gone", || !differs());
}
