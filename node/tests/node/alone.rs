//! A node with no cluster.

use std::{pin::pin, time::Duration};

use driftgate::{Charge, Config, Error, Refusal};

use crate::{admitted, eventually, is_degraded, policy, poll_once, start};

#[tokio::test]
async fn a_lone_node_is_exact_and_ready_at_once() {
    let node = start(&policy("api", "10/h", "")).await;
    assert!(node.is_ready());
    assert_eq!(node.cluster_addr(), None);
    let api = node.limiter("api").unwrap();
    assert_eq!(admitted(&api, "alice", 20).await, 10);

    let refused = api.try_check("alice").unwrap();
    assert_eq!(refused.refusal(), Some(Refusal::Exhausted));
    assert_eq!((refused.limit(), refused.remaining()), (10, 0));
    assert!((300..=360).contains(&refused.retry_after().unwrap().as_secs()));

    let too_large = api.check_n("bob", 11).await;
    assert_eq!(too_large.refusal(), Some(Refusal::NeverFits));
    assert_eq!(too_large.retry_after(), None);
    assert_eq!(api.peek("bob").remaining(), 10);
    let unknown = node.limiter("apl");
    assert!(matches!(unknown, Err(Error::UnknownPolicy { .. })));
}

#[tokio::test]
async fn a_check_is_a_small_future_that_completes_on_its_first_poll() {
    let node = start(&policy("api", "10/h", "")).await;
    let api = node.limiter("api").unwrap();
    let check = api.check("alice");
    assert!(size_of_val(&check) <= 64, "{}", size_of_val(&check));
    assert!(poll_once(pin!(check)).is_ready());
}

#[tokio::test]
async fn a_permit_lasts_as_long_as_its_decision() {
    let node = start(&policy("jobs", "1", "algorithm = \"concurrency\"")).await;
    let jobs = node.limiter("jobs").unwrap();
    let permit = jobs.check("alice").await;
    assert!(permit.is_held());
    assert!(!jobs.check("alice").await.is_allowed());
    drop(permit);
    assert!(jobs.check("alice").await.is_allowed());
}

#[tokio::test]
async fn a_reservation_is_settled_refunded_or_kept() {
    let node = start(&policy("tokens", "100/year", "")).await;
    let tokens = node.limiter("tokens").unwrap();
    let left = || tokens.peek("alice").remaining();
    tokens.reserve("alice", 50).await.refund();
    assert_eq!(left(), 100);
    tokens.reserve("alice", 10).await.settle(30);
    assert_eq!(left(), 70);
    drop(tokens.reserve("alice", 20).await);
    assert_eq!(left(), 50);
}

#[tokio::test]
async fn a_shadow_policy_reports_and_refuses_nothing() {
    let node = start(&(policy("api", "3/h", "") + &policy("trial", "1/h", "shadow = true"))).await;
    let (api, trial) = (node.limiter("api").unwrap(), node.limiter("trial").unwrap());
    let charges = [Charge::new(&trial, "alice"), Charge::new(&api, "alice")];
    let mut seen = Vec::new();
    for _ in 0..4 {
        let decisions = node.check_all(&charges).await;
        seen.push((decisions.is_allowed(), decisions[0].would_refuse()));
    }
    assert_eq!(
        seen,
        [(true, false), (true, true), (true, true), (false, true)]
    );
    let metrics = node.metrics();
    let counted = "{policy=\"trial\",outcome=\"shadow_refused\"} 2";
    assert!(metrics.contains(counted), "{metrics}");
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_holds_a_check_back_and_a_cancelled_one_is_refunded() {
    let leaky = policy("queue", "5/h", "algorithm = \"leaky-bucket\"");
    let node = start(&(leaky + &policy("api", "10/year", ""))).await;
    let (queue, api) = (node.limiter("queue").unwrap(), node.limiter("api").unwrap());
    assert_eq!(queue.check("alice").await.delay(), Duration::ZERO);

    assert!(poll_once(pin!(queue.check("alice"))).is_pending());
    let both = [Charge::new(&queue, "alice"), Charge::new(&api, "alice")];
    assert!(poll_once(pin!(node.check_all(&both))).is_pending());
    assert_eq!(queue.peek("alice").remaining(), 4);
    assert_eq!(api.peek("alice").remaining(), 10);

    let start = tokio::time::Instant::now();
    let decisions = node.check_all(&both).await;
    assert!(start.elapsed() > Duration::from_secs(600));
    assert!(decisions.is_allowed() && !decisions[1].is_held());
    assert_eq!(api.peek("alice").remaining(), 9);
}

#[tokio::test]
async fn a_reload_keeps_what_was_spent() {
    for (limit, left) in [("100/year", 20), ("200/year", 120), ("50/year", 0)] {
        let node = start(&policy("api", "100/year", "")).await;
        let api = node.limiter("api").unwrap();
        assert!(api.check_n("alice", 80).await.is_allowed());
        let config = Config::parse(&policy("api", limit, "")).unwrap();
        assert!(node.reload(config).unwrap().needs_restart.is_empty());
        assert_eq!(api.spec().limit, limit.parse().unwrap());
        assert_eq!(admitted(&api, "alice", 200).await, left);
    }
}

#[tokio::test]
async fn a_bad_reload_leaves_the_old_configuration_in_force() {
    let node = start(&policy("api", "1/h", "")).await;
    let mut bad = Config::parse(&policy("api", "9/h", "")).unwrap();
    bad.policies[0].burst = Some(0);
    assert!(node.reload(bad).unwrap_err().to_string().contains("burst"));
    assert!(is_degraded(&node, "reload_failed"));
    assert_eq!(admitted(&node.limiter("api").unwrap(), "alice", 5).await, 1);

    let good = format!(
        "[node]\nmax_keys = 5\n[cluster]\n{}",
        policy("api", "9/h", "")
    );
    let reloaded = node.reload(Config::parse(&good).unwrap()).unwrap();
    assert_eq!(reloaded.needs_restart, ["node.max_keys", "cluster"]);
    assert!(node.config().cluster.is_none());
    assert_eq!(node.status().degraded, []);
}

#[tokio::test]
async fn a_limiter_follows_reloads_and_keeps_a_removed_policy_until_it_is_dropped() {
    let node = start(&policy("api", "1/h", "shadow = true")).await;
    let api = node.limiter("api").unwrap();
    let reload = |toml: &str| node.reload(Config::parse(toml).unwrap()).unwrap();
    assert_eq!(admitted(&api, "alice", 3).await, 3);
    reload(&policy("api", "1/h", ""));
    assert_eq!(admitted(&api, "alice", 3).await, 0);
    reload("");
    assert_eq!(admitted(&api, "carol", 3).await, 1);
    assert!(node.limiter("api").is_err());
    reload(&policy("api", "2/h", ""));
    assert_eq!(admitted(&api, "bob", 3).await, 2);
    reload("");
    drop(api);
    eventually("it is gone", || node.status().policies.is_empty()).await;
}

#[tokio::test]
async fn keys_stay_out_of_status_and_metrics_and_names_stay_text() {
    let name = "a\"} 1\\";
    let node = start(&policy(name, "1/h", "")).await;
    let key = "sk_live_0123456789abcdef";
    admitted(&node.limiter(name).unwrap(), key, 3).await;
    assert_eq!(node.status().most_refused[0].refused, 2);
    assert!(!format!("{:?}", node.status()).contains("0123"));
    assert_eq!(node.status_with_keys().most_refused[0].key, key);
    let metrics = node.metrics();
    assert!(!metrics.contains("sk_"));
    assert!(
        metrics.contains(r#"policy="a\"} 1\\",outcome"#),
        "{metrics}"
    );
}

#[tokio::test]
async fn a_full_table_is_reported_and_idle_keys_are_swept() {
    let node = start(&format!(
        "[node]\nmax_keys = 100\n{}",
        policy("api", "1/2s", "")
    ))
    .await;
    let api = node.limiter("api").unwrap();
    for number in 0..1000 {
        assert!(api.check(&number.to_string()).await.is_allowed());
    }
    assert!(node.status().evictions > 0);
    assert!(is_degraded(&node, "table_full"));
    eventually("the table is empty", || node.status().keys == 0).await;
}

#[tokio::test]
async fn a_plan_counts_apart_and_a_reset_covers_it() {
    let node = start(&policy("api", "1/h", "plans = { pro = \"3/h\" }")).await;
    let api = node.limiter("api").unwrap();
    assert_eq!(admitted(&api.plan("pro").unwrap(), "alice", 5).await, 3);
    assert!(matches!(api.plan("gold"), Err(Error::UnknownPlan { .. })));
    let left = || {
        let quotas = node.inspect_key("api", "alice").unwrap().quotas;
        quotas.iter().map(|one| one.remaining).collect::<Vec<_>>()
    };
    assert_eq!(left(), [1, 0]);
    node.reset_key("api", "alice").unwrap();
    assert_eq!(left(), [1, 3]);
}
