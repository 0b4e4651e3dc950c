//! Statuses, headers and bodies.

use driftgate::client::Advice;
use serde_json::json;

use super::*;

#[tokio::test]
async fn an_allowed_response_has_both_default_dialects() {
    let (_, app) = api("").await;
    let reply = send(&app, get("/")).await;
    assert_eq!((reply.status, &*reply.body), (200, "hello"));
    for (name, value) in [
        ("ratelimit-limit", Some("10")),
        ("ratelimit-remaining", Some("9")),
        ("ratelimit-reset", Some("8640")),
        ("ratelimit", Some(r#""api";r=9;t=8640;a=9;w=8640"#)),
        ("ratelimit-policy", Some(r#""api";q=10;w=86400"#)),
        ("x-ratelimit-limit", None),
        ("retry-after", None),
        ("cache-control", None),
    ] {
        assert_eq!(reply.header(name), value, "{name}");
    }
}

#[tokio::test]
async fn a_refusal_says_which_quota_and_when_to_come_back() {
    let (_, app) = api("scope = 'user'\n[[rule]]\npolicy = 'api'\ncost = 6").await;
    send(&app, get("/")).await;
    let reply = send(&app, get("/").header("x-request-id", "r-1")).await;
    let retry_after: u64 = reply.header("retry-after").unwrap().parse().unwrap();
    assert!(
        (17_200..=17_340).contains(&retry_after),
        "two tokens, and jitter: {retry_after}"
    );
    assert_eq!((reply.status, reply.remaining()), (429, Some(4)));
    assert_eq!(reply.header("cache-control"), Some("no-store"));
    assert_eq!(
        reply.header("content-type"),
        Some("application/problem+json")
    );
    let expected = json!({
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "Quota exceeded",
        "status": 429,
        "detail": "The rate limit is used up. Retry after the time given.",
        "violated-policies": ["api"],
        "code": "rate_limit_exceeded",
        "scope": "user",
        "policy": "api",
        "retryable": true,
        "retry_after": retry_after,
        "request_id": "r-1",
    });
    assert_eq!(reply.json(), expected);

    let advice = Advice::read(&reply.headers);
    assert!(advice.structured[0].reset <= advice.retry_after);
    assert!(advice.three_field.unwrap().reset > advice.retry_after);
}

#[tokio::test]
async fn a_wait_of_a_fraction_of_a_second_is_one_second() {
    let app = app(start("[[policy]]\nname = 'api'\nlimit = '1/300ms'")
        .await
        .layer());
    let mut refusals = 0;
    while refusals < 20 {
        let reply = send(&app, get("/")).await;
        if reply.status == 429 {
            assert_eq!(reply.header("retry-after"), Some("1"));
            refusals += 1;
        }
    }
}

#[tokio::test]
async fn a_cost_that_never_fits_is_not_retryable() {
    let (_, app) = api("[[rule]]\npolicy = 'api'\ncost = 11").await;
    let reply = send(&app, get("/")).await;
    assert_eq!((reply.status, reply.header("retry-after")), (429, None));
    assert_eq!(reply.json()["retryable"], false);
    assert_eq!(reply.remaining(), Some(10));
}

#[tokio::test]
async fn of_several_limits_the_three_fields_show_the_tightest_and_the_list_all() {
    let (_, app) =
        api("[[policy]]\nname = 'burst'\nlimit = '1/h'\n[[policy]]\nname = 'slow'\nlimit = '1/2h'")
            .await;
    let reply = send(&app, get("/")).await;
    assert_eq!(reply.header("ratelimit-limit"), Some("1"));
    assert_eq!(reply.header("ratelimit-reset"), Some("7200"));
    assert_eq!(
        reply.header("ratelimit-policy"),
        Some(r#""api";q=10;w=86400, "burst";q=1;w=3600, "slow";q=1;w=7200"#)
    );
    let problem = send(&app, get("/")).await.json();
    assert_eq!(problem["violated-policies"], json!(["slow", "burst"]));
    assert!(problem["retry_after"].as_u64() > Some(7100));
}

#[tokio::test]
async fn remaining_never_exceeds_the_limit() {
    let reply = send(&api("burst = 30").await.1, get("/")).await;
    assert_eq!(
        (reply.header("ratelimit-limit"), reply.remaining()),
        (Some("30"), Some(29))
    );
    assert_eq!(
        reply.header("ratelimit-policy"),
        Some(r#""api";q=30;w=259200"#)
    );
}

#[tokio::test]
async fn a_secondary_limit_refuses_without_showing_its_quota() {
    let (_, app) = api("[[policy]]\nname = 'abuse'\nlimit = '1/h'\nsecondary = true").await;
    for status in [200, 429] {
        let reply = send(&app, get("/")).await;
        assert_eq!((reply.status, reply.remaining()), (status, Some(9)));
        assert!(!format!("{:?}", reply.headers).contains("abuse"));
    }
    let problem = send(&app, get("/")).await.json();
    assert_eq!(problem["code"], "secondary_rate_limit");
    assert!(
        problem["type"]
            .as_str()
            .unwrap()
            .ends_with("#abnormal-usage-detected")
    );
}

#[tokio::test]
async fn shadow_policies_and_exempt_keys_neither_refuse_nor_show() {
    for extra in ["shadow = true", "exempt = ['192.0.2.1']"] {
        let (_, app) = api(extra).await;
        for _ in 0..12 {
            let reply = send(&app, get("/")).await;
            assert_eq!(
                (reply.status, reply.header("ratelimit"), reply.remaining()),
                (200, None, None)
            );
        }
    }
}

#[tokio::test]
async fn the_legacy_reset_is_a_unix_time_or_seconds() {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    for (dialect, least) in [("legacy-unix", now + 8640), ("legacy-seconds", 8640)] {
        let reply = send(
            &api(&format!("[http]\nheaders = ['{dialect}']")).await.1,
            get("/"),
        )
        .await;
        let reset: u64 = reply.header("x-ratelimit-reset").unwrap().parse().unwrap();
        assert!((least..least + 100).contains(&reset), "{dialect}: {reset}");
        assert_eq!(reply.header("x-ratelimit-remaining"), Some("9"));
        assert_eq!((reply.header("ratelimit"), reply.remaining()), (None, None));
    }
}

#[tokio::test]
async fn nested_layers_merge_their_headers() {
    let outer = start(API).await;
    let inner = start("[[policy]]\nname = 'inner'\nlimit = '3/day'").await;
    let reply = send(&app(inner.layer()).layer(outer.layer()), get("/")).await;
    assert_eq!(
        (reply.header("ratelimit-limit"), reply.remaining()),
        (Some("3"), Some(2))
    );
    assert_eq!(
        reply.header("ratelimit-policy"),
        Some(r#""inner";q=3;w=86400, "api";q=10;w=86400"#)
    );
}

#[tokio::test]
async fn hostile_text_stays_text_and_the_key_is_never_echoed() {
    const NAME: &str = r#"a"b\, c;r=9"#;
    const ID: &str = r#""},"status":200,"x":"</script><img src=x>&\u0000"#;
    let toml = format!(
        "[[policy]]\nname = '{NAME}'\nlimit = '0/day'\nscope = 'é\u{2028}'\n\
         [[rule]]\npolicy = '{NAME}'\nkey = ['header:x-api-key', 'path']"
    );
    let request =
        get("/%0d%0aSet-Cookie:%20a=b/%3Cscript%3E").header("x-api-key", &b"s3cret\xff\"<b>"[..]);
    let reply = send(
        &app(start(&toml).await.layer()),
        request.header("x-request-id", ID),
    )
    .await;

    let problem = reply.json();
    assert_eq!(
        (&problem["status"], &problem["request_id"]),
        (&json!(429), &json!(ID))
    );
    assert_eq!(
        (&problem["policy"], &problem["scope"]),
        (&json!(NAME), &json!("é\u{2028}"))
    );
    assert!(reply.body.is_ascii() && !reply.body.contains(['<', '>', '&', '\n']));
    let whole = format!("{:?}{}", reply.headers, reply.body);
    assert!(!whole.contains("s3cret") && !whole.contains("Cookie"));

    for field in ["ratelimit", "ratelimit-policy"] {
        let list: sfv::List = sfv::Parser::new(reply.header(field).unwrap())
            .parse()
            .unwrap();
        let [sfv::ListEntry::Item(item)] = &list[..] else {
            panic!("{list:?}");
        };
        assert_eq!(item.bare_item.as_string().unwrap().as_str(), NAME);
    }
}
