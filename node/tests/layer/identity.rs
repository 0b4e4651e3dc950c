//! Whose bucket a request is charged to.

use super::*;

#[tokio::test]
async fn a_client_keeps_its_bucket_whatever_it_claims_and_whichever_port_it_uses() {
    let (node, app) = api("").await;
    send(&app, from("192.0.2.1:1111")).await;
    send(
        &app,
        from("192.0.2.1:2222").header("x-forwarded-for", "203.0.113.7"),
    )
    .await;
    send(
        &app,
        from("[::ffff:192.0.2.1]:3333").header("forwarded", "for=203.0.113.7"),
    )
    .await;
    assert_eq!(spent(&node, "api", "192.0.2.1"), 3);
    assert_eq!(
        send(&app, from("192.0.2.2:1111")).await.remaining(),
        Some(9)
    );
}

#[tokio::test]
async fn one_ipv6_network_is_one_client() {
    let (node, app) = api("").await;
    send(&app, from("[2001:db8:0:1::1]:1")).await;
    send(&app, from("[2001:db8:0:1:ffff::2]:1")).await;
    assert_eq!(spent(&node, "api", "2001:db8:0:1::/64"), 2);
    assert_eq!(
        send(&app, from("[2001:db8:0:2::1]:1")).await.remaining(),
        Some(9)
    );
}

#[tokio::test]
async fn behind_a_trusted_proxy_a_client_cannot_choose_its_address() {
    let (node, app) = api("[http]\ntrusted_proxies = ['10.0.0.0/8', '::1']").await;
    for chain in [
        "192.0.2.1",
        "203.0.113.7, 192.0.2.1",
        "10.9.9.9, 192.0.2.1, 10.0.0.2",
    ] {
        send(&app, from("10.0.0.1:1").header("x-forwarded-for", chain)).await;
    }
    assert_eq!(spent(&node, "api", "192.0.2.1"), 3);
}

#[tokio::test]
async fn a_request_without_its_key_is_limited_by_address() {
    let (node, app) = api("[[rule]]\npolicy = 'api'\nkey = 'header:X-Api-Key'").await;
    send(&app, get("/").header("x-api-key", "alice")).await;
    send(&app, get("/")).await;
    send(&app, get("/").header("x-api-key", " ")).await;
    send(
        &app,
        get("/")
            .header("x-api-key", "random")
            .header("x-api-key", "alice"),
    )
    .await;
    assert_eq!(spent(&node, "api", "alice"), 1);
    assert_eq!(spent(&node, "api", "192.0.2.1"), 3);
}

#[tokio::test]
async fn a_chosen_key_cannot_pass_for_an_address() {
    let (node, app) =
        api("exempt = ['10.0.0.1']\n[[rule]]\npolicy = 'api'\nkey = 'header:x-api-key'").await;
    for key in ["10.0.0.1", "192.0.2.9", &"k".repeat(20_000)] {
        send(&app, get("/").header("x-api-key", key)).await;
        assert_eq!(
            send(&app, get("/").header("x-api-key", key))
                .await
                .remaining(),
            Some(8)
        );
    }
    assert_eq!(spent(&node, "api", "192.0.2.9"), 0);
}

#[tokio::test]
async fn each_source_gives_one_key_for_all_its_spellings() {
    for (source, key) in [
        ("'bearer'", "t0k"),
        ("'query:api key'", "a b"),
        ("'param:id'", "42"),
        ("'host'", "example.com"),
        ("'path'", "/users/42"),
        ("'global'", "global"),
        ("['ip', 'method']", "192.0.2.1\tGET"),
    ] {
        let (node, app) = api(&format!(
            "[[rule]]\npolicy = 'api'\npath = '/users/{{id}}'\nkey = {source}"
        ))
        .await;
        for (target, host, authorization) in [
            ("/users/42?api+key=a+b", "example.com", "Bearer t0k"),
            (
                "//Users/%342/?x=1&api%20key=%61%20b",
                "EXAMPLE.com.:8080",
                "bearer   t0k",
            ),
        ] {
            send(
                &app,
                get(target)
                    .header("host", host)
                    .header("authorization", authorization),
            )
            .await;
        }
        assert_eq!(spent(&node, "api", key), 2, "{source}");
    }
}

#[tokio::test]
async fn without_a_peer_address_the_layer_says_so_and_serves_nothing() {
    let (node, app) = api("").await;
    let reply = send(
        &app,
        Request::builder().header("x-forwarded-for", "192.0.2.1"),
    )
    .await;
    assert_eq!(
        (reply.status, reply.json()["code"].as_str()),
        (500, Some("client_address_unknown"))
    );
    assert!(reply.body.contains("into_make_service_with_connect_info"));

    let app = super::app(node.layer().with_peer([192, 0, 2, 1].into()));
    assert_eq!(send(&app, Request::builder()).await.remaining(), Some(9));
}

#[tokio::test]
async fn a_rule_that_needs_no_address_works_without_one() {
    let (_, app) = api("scope = 'global'").await;
    send(&app, from(CLIENT)).await;
    assert_eq!(send(&app, Request::builder()).await.remaining(), Some(8));
}
