//! Which rules apply, and what they cost.

use driftgate::http::{Reservation, Rule};

use super::*;

const ME: &str = "192.0.2.1";

/// What one request costs under `api` on a fresh node.
async fn cost(rules: &str, request: request::Builder, body: Body) -> u64 {
    let (node, app) = api(rules).await;
    send_body(&app, request, body).await;
    spent(&node, "api", ME)
}

#[tokio::test]
async fn a_refused_request_is_charged_to_none_of_its_limits() {
    let node = start(
        "policy = [{ name = 'user', limit = '5/day' }, { name = 'tenant', limit = '10/day' }]
         rule = [{ policy = 'tenant', key = 'header:x-tenant' }, { policy = 'user', key = 'header:x-user' }]",
    )
    .await;
    let (app, mut admitted) = (app(node.layer()), 0);
    for _ in 0..20 {
        let reply = send(
            &app,
            get("/")
                .header("x-user", "alice")
                .header("x-tenant", "acme"),
        )
        .await;
        admitted += u32::from(reply.status == 200);
    }
    assert_eq!((admitted, spent(&node, "tenant", "acme")), (5, 5));
}

#[tokio::test]
async fn the_most_specific_rule_sets_the_cost_in_any_order() {
    let mut rules = [
        "",
        "path = '/search'\ncost = 5",
        "path = '/search'\nmethod = 'post'\ncost = 6",
        "path = '/files/*'\ncost = 3",
        "path = '/files/{id}/meta'\nmethod = ['GET']\ncost = 2",
        "host = '*.example.com'\ncost = 4",
        "headers = { X-Batch = 'yes' }\ncost = 7",
    ]
    .map(|rule| format!("[[rule]]\npolicy = 'api'\n{rule}\n"));
    for _ in 0..2 {
        rules.reverse();
        for (request, expected) in [
            (get("/other"), 1),
            (get("/search?q=1"), 5),
            (get("/search/more"), 1),
            (get("/search").method("POST"), 6),
            (get("/files"), 3),
            (get("/files/a/b/c"), 3),
            (get("/files/a/meta"), 2),
            (get("/files/a/meta").method("HEAD"), 2),
            (get("/files/a/meta").method("PUT"), 3),
            (get("http://API.example.com/"), 4),
            (get("/").header("host", "notexample.com"), 1),
            (get("/").header("x-batch", "yes"), 7),
        ] {
            let shown = format!("{request:?}");
            assert_eq!(
                cost(&rules.concat(), request, Body::empty()).await,
                expected,
                "{shown}"
            );
        }
    }
}

#[tokio::test]
async fn no_spelling_of_a_path_is_cheaper() {
    let rules = "[[rule]]\nexempt = true\npath = '/health/*'\n\
                 [[rule]]\npolicy = 'api'\npath = '/search'\ncost = 5\n\
                 [[rule]]\npolicy = 'api'\npath = '/files/*'\ncost = 3";
    for (target, expected) in [
        ("/health", 0),
        ("/a/../search", 5),
        ("//search/", 5),
        ("/%73earch", 5),
        ("/Search;x=1", 5),
        ("/health/%2e%2e/search", 5),
        // axum would give this one to the handler of `/files/{*rest}`.
        ("/files/../health", 3),
    ] {
        assert_eq!(
            cost(rules, get(target), Body::empty()).await,
            expected,
            "{target}"
        );
    }
}

#[tokio::test]
async fn an_exemption_alone_leaves_every_other_request_limited() {
    let toml = "[[policy]]\nname = 'other'\nlimit = '5/day'\n\
                [[rule]]\nexempt = true\npath = '/health'\n\
                [[rule]]\nexempt = true\npolicy = 'other'\nmethod = 'GET'";
    let (node, app) = api(toml).await;
    for request in [
        get("/health").method("POST"),
        get("/"),
        get("/").method("POST"),
    ] {
        send(&app, request).await;
    }
    assert_eq!((spent(&node, "api", ME), spent(&node, "other", ME)), (2, 1));
}

#[tokio::test]
async fn a_body_costs_its_size_and_an_unknown_size_is_not_free() {
    let unknown = || Body::from_stream(Body::from("x").into_data_stream());
    let rule = "[[rule]]\npolicy = 'api'\nbytes_per_token = 100\n";
    let post = || get("/").method("POST");
    assert_eq!(cost(rule, post(), Body::empty()).await, 1);
    assert_eq!(cost(rule, post(), Body::from(vec![0; 301])).await, 4);
    assert_eq!(
        cost(rule, post().header("content-length", 500), unknown()).await,
        5
    );
    assert_eq!(cost(rule, post(), unknown()).await, 10);
    assert_eq!(cost(rule, get("/"), unknown()).await, 10);
    assert_eq!(
        cost(&format!("{rule}unknown_size_cost = 6"), post(), unknown()).await,
        6
    );
    assert_eq!(
        cost("unit = 'content-bytes'", post(), Body::from("abc")).await,
        3
    );
}

#[tokio::test]
async fn closures_choose_the_key_the_plan_and_the_cost() {
    #[derive(Clone)]
    struct User(&'static str, &'static str);

    let node = start(&format!("{API}plans = {{ pro = {{ limit = '100/day' }} }}")).await;
    let rule = Rule::new("api")
        .when(|request| request.path() != "/free")
        .key_with(|request| Some(request.extension::<User>()?.0.into()))
        .plan_with(|request| Some(request.extension::<User>()?.1.into()))
        .cost_with(|request| request.query().len() as u64);
    let app = app(node.layer().with_rules([rule]).unwrap());

    let reply = send(&app, get("/?abc").extension(User("alice", "pro"))).await;
    assert_eq!(
        (reply.remaining(), reply.header("ratelimit-policy")),
        (Some(97), Some(r#""api";q=100;w=86400"#))
    );
    assert_eq!(
        send(&app, get("/?ab").extension(User("bob", "none")))
            .await
            .remaining(),
        Some(8)
    );
    assert_eq!(send(&app, get("/free?abc")).await.remaining(), None);
    send(&app, get("/?a")).await;
    assert_eq!(spent(&node, "api", ME), 1);

    let error = node
        .layer()
        .with_rules([Rule::new("api"), Rule::new("nope")])
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "rule 2, `policy`: there is no [[policy]] named \"nope\""
    );
}

#[tokio::test]
async fn a_handler_settles_its_estimate() {
    let node = start(&format!(
        "{API}[[rule]]\npolicy = 'api'\ncost = 4\nreserve = true"
    ))
    .await;
    let handler = async |reservation: Reservation, actual: String| {
        if let Ok(actual) = actual.parse() {
            reservation.settle(actual);
        }
    };
    let app = Router::new().fallback(handler).layer(node.layer());
    for (actual, total) in [("1", 1), ("0", 1), ("unsettled", 5), ("5", 10)] {
        assert_eq!(send_body(&app, get("/"), actual.into()).await.status, 200);
        assert_eq!(spent(&node, "api", ME), total, "{actual}");
    }
}

#[tokio::test]
async fn rules_follow_a_reload_and_spend_is_kept() {
    let (node, app) = api("").await;
    assert_eq!(send(&app, get("/")).await.remaining(), Some(9));
    let reload = |toml: &str| node.reload(Config::parse(toml).unwrap()).unwrap();
    reload(&format!("{API}[[rule]]\npolicy = 'api'\ncost = 3"));
    assert_eq!(send(&app, get("/")).await.remaining(), Some(6));
    reload("[[policy]]\nname = 'new'\nlimit = '2/day'");
    assert_eq!(
        send(&app, get("/")).await.header("ratelimit-policy"),
        Some(r#""new";q=2;w=86400"#)
    );
}

#[tokio::test]
async fn each_of_a_thousand_rules_matches_its_own_requests() {
    let rule = |n: u64| {
        let condition = match n % 3 {
            0 => format!("path = '/r{n}/{{id}}'"),
            1 => format!("host = 'r{n}.example.com'"),
            _ => format!("headers = {{ x-tenant = 'r{n}' }}"),
        };
        format!("[[rule]]\npolicy = 'big'\nkey = 'bearer'\ncost = {n}\n{condition}\n")
    };
    let rules: String = (0..1000).map(rule).collect();
    let (node, app) = api(&format!(
        "[[policy]]\nname = 'big'\nlimit = '1000/year'\n{rules}"
    ))
    .await;
    for n in 0..1000 {
        let request =
            get(&format!("http://r{n}.example.com/r{n}/x")).header("x-tenant", format!("r{n}"));
        send(
            &app,
            request.header("authorization", format!("Bearer k{n}")),
        )
        .await;
        assert_eq!(spent(&node, "big", &format!("k{n}")), n);
    }
}

#[test]
fn a_wrong_setting_names_its_line_and_what_would_be_right() {
    for (lines, expected) in [
        ("[[rule]]\npolicy = 'apy'", "no [[policy]] named \"apy\""),
        (
            "[[rule]]\npolicy = 'api'\npath = 'search'",
            "must start with \"/\"",
        ),
        (
            "[[rule]]\npolicy = 'api'\npath = '/v1/*.json'",
            "is not a segment",
        ),
        (
            "[[rule]]\npolicy = 'api'\npath = '/**/x'",
            "is not a segment",
        ),
        ("[[rule]]\npolicy = 'api'\nkey = 'x-api-key'", "header:NAME"),
        ("[[rule]]\npolicy = 'api'\nkey = 'param:id'", "has no {id}"),
        (
            "[[rule]]\npolicy = 'api'\nplan = 'pro'",
            "not one of the `plans`",
        ),
        (
            "[[rule]]\npolicy = 'api'\nmethod = 'PSOT'",
            "is not a method",
        ),
        (
            "[[rule]]\npolicy = 'api'\nhost = 'example.com:443'",
            "without a scheme or port",
        ),
        (
            "[[rule]]\npolicy = 'api'\nbytes_per_token = 0",
            "at least 1",
        ),
        (
            "[[rule]]\npolicy = 'api'\nreserve = true\nfree_retries = 1",
            "cannot go with",
        ),
        (
            "[[rule]]\npolicy = 'api'\nweight = 2",
            "unknown field `weight`",
        ),
        ("[[rule]]", "name the policy"),
        (
            "[http]\ntrusted_proxies = ['10.0.0.0/33']",
            "is not an address or a network",
        ),
        ("[http]\nheaders = ['draft-7']", "three-field, structured"),
        ("[http]\nmax_in_flight = 0", "at least 1"),
    ] {
        let toml = format!("{API}{lines}");
        let error = Config::parse(&toml).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
        assert_eq!(error.line(), Some(toml.lines().count()), "{error}");
    }
}
