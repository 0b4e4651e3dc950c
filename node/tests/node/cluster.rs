//! Several nodes over real QUIC.

use std::{net::UdpSocket, pin::pin, time::Duration};

use driftgate::{Config, Error, Node, Secret};

use crate::{admitted, eventually, formed, is_degraded, member, policy, poll_once, start_cluster};

const PATIENT: &str = "max_wait = \"10s\"";

#[tokio::test]
async fn one_node_borrows_a_whole_burst_and_the_others_see_it() {
    let nodes = start_cluster(3, &policy("api", "90/day", PATIENT)).await;
    let api = |index: usize| nodes[index].limiter("api").unwrap();
    assert!(api(0).try_check_n("alice", 80).is_none());
    let decision = api(0).check_n("alice", 80).await;
    assert!(decision.is_allowed() && !decision.is_held());
    eventually("a peer sees it", || api(1).peek("alice").remaining() == 10).await;

    nodes[2].reset_key("api", "alice").unwrap();
    eventually("a peer sees the reset", || {
        api(0).peek("alice").remaining() == 90
    })
    .await;
    assert_eq!(admitted(&api(1), "alice", 90).await, 90);
}

#[tokio::test]
async fn the_first_check_after_a_start_is_admitted_even_if_a_seed_is_silent() {
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let toml = policy("api", "90/day", "max_wait = \"0s\"");
    let mut config = member(&toml, &Secret::generate(), &[]);
    let cluster = config.cluster.as_mut().unwrap();
    cluster.seeds.push(silent.local_addr().unwrap().to_string());
    let node = Node::start(config).await.unwrap();
    assert_eq!(admitted(&node.limiter("api").unwrap(), "alice", 5).await, 5);
}

#[tokio::test]
async fn a_cancelled_check_leaves_nothing_charged_and_no_permit_held() {
    let jobs = policy(
        "jobs",
        "90",
        &format!("algorithm = \"concurrency\"\n{PATIENT}"),
    );
    let nodes = start_cluster(3, &(policy("api", "90/day", PATIENT) + &jobs)).await;
    for name in ["api", "jobs"] {
        let limiter = nodes[0].limiter(name).unwrap();
        for (key, after_its_verdict) in [("early", false), ("late", true)] {
            {
                let mut check = pin!(limiter.check_n(key, 80));
                if let std::task::Poll::Ready(decision) = poll_once(check.as_mut()) {
                    // The peers answered while this thread was not running.
                    assert!(decision.is_allowed());
                    continue;
                }
                if after_its_verdict {
                    eventually("it is charged", || limiter.peek(key).remaining() == 10).await;
                }
            }
            assert_eq!(nodes[0].status().waiters, 0);
            assert_eq!(limiter.peek(key).remaining(), 90, "{name} {key}");
            assert!(limiter.check_n(key, 80).await.is_allowed(), "{name} {key}");
        }
    }
}

#[tokio::test]
async fn a_shadow_policy_never_waits_for_its_loan_but_is_charged() {
    let nodes = start_cluster(
        3,
        &policy("trial", "90/day", "shadow = true\nmax_wait = \"10s\""),
    )
    .await;
    let trial = nodes[0].limiter("trial").unwrap();
    assert!(!trial.try_check_n("alice", 80).unwrap().would_refuse());
    eventually("it is charged", || trial.peek("alice").remaining() == 10).await;
}

#[tokio::test]
async fn status_shows_members_and_policies_that_differ() {
    let nodes = start_cluster(2, &policy("api", "90/day", "")).await;
    let peer = || {
        let mut members = nodes[0].status().members.into_iter();
        members.find(|member| !member.is_self).unwrap()
    };
    eventually("the round trip is known", || peer().round_trip_ms.is_some()).await;
    assert_eq!(
        peer().address,
        nodes[1].cluster_addr().map(|a| a.to_string())
    );
    assert!(nodes[0].status().policies[0].bound.contains("99"));
    let live = nodes[0].forget_member(nodes[1].name());
    assert!(matches!(live, Err(Error::NotSilent { .. })));

    let reload = |node: &Node| {
        let mut config = Config::clone(&node.config());
        config.policies[0].burst = Some(50);
        node.reload(config).unwrap();
    };
    reload(&nodes[1]);
    eventually("they differ", || peer().policies_differ).await;
    assert!(is_degraded(&nodes[0], "policies_differ"));
    reload(&nodes[0]);
    eventually("they agree", || !peer().policies_differ).await;
}

#[tokio::test]
async fn after_shutdown_the_port_is_free_and_checks_do_not_wait() {
    let nodes = start_cluster(2, &policy("api", "90/day", "max_wait = \"60s\"")).await;
    let api = nodes[0].limiter("api").unwrap();
    nodes[0].shutdown().await;
    assert!(!nodes[0].is_ready());
    assert!(is_degraded(&nodes[0], "stalled"));
    UdpSocket::bind(nodes[0].cluster_addr().unwrap()).unwrap();
    assert!(poll_once(pin!(api.check_n("alice", 80))).is_ready());
    formed(&nodes[1..]).await;
    assert_eq!(nodes[1].status().silent, []);
}

#[tokio::test]
async fn a_node_that_is_dropped_leaves() {
    let mut nodes = start_cluster(2, &policy("api", "90/day", "")).await;
    nodes.pop();
    formed(&nodes).await;
    assert_eq!(nodes[0].status().silent, []);
}

#[tokio::test]
async fn a_blocked_application_runtime_does_not_stall_the_node() {
    let nodes = start_cluster(2, &policy("api", "90/day", PATIENT)).await;
    let api = nodes[0].limiter("api").unwrap();
    let mut check = pin!(api.check_n("alice", 80));
    // This test's runtime has one thread, which never yields from here on.
    let decision = loop {
        match poll_once(check.as_mut()) {
            std::task::Poll::Ready(decision) => break decision,
            std::task::Poll::Pending => std::thread::sleep(Duration::from_millis(5)),
        }
    };
    assert!(decision.is_allowed());
}

#[tokio::test]
async fn a_port_in_use_is_an_error_that_names_it() {
    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    let mut config = member("", &Secret::generate(), &[]);
    config.cluster.as_mut().unwrap().listen = taken.local_addr().unwrap();
    let error = Node::start(config).await.unwrap_err().to_string();
    assert!(error.contains(&taken.local_addr().unwrap().to_string()));
}
