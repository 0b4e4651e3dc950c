//! The rate limit service, through a gRPC client.

use std::io::Read;
use std::net::SocketAddr;
use std::process::Command;

use driftgate_tests::{Signal, free_address, wait_until};
use envoy_types::pb::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::Code;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_client::RateLimitServiceClient;
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};

use crate::support::*;

// Yearly windows, so that none ends during a test.
const SHOP: &str = "
domain: shop
descriptors:
  - key: user
    rate_limit: { name: per-user, unit: year, requests_per_unit: 10 }
  - key: user
    value: banned
    rate_limit: { unit: year, requests_per_unit: 0 }
  - key: partner
    rate_limit:
      unlimited: true
      replaces: [name: per-user]
  - key: trial
    shadow_mode: true
    rate_limit: { unit: year, requests_per_unit: 1 }
";

struct Service {
    node: Lone,
    address: SocketAddr,
}

impl Service {
    fn start() -> Self {
        let address = free_address();
        let toml = format!(
            "[envoy]\nlisten = \"{address}\"\nfiles = [\"limits\"]\noverrides = [\"2/365days\"]\n"
        );
        let mut node = Lone::prepare(&toml);
        node.write("limits/shop.yaml", SHOP);
        node.start();
        Self { node, address }
    }

    #[tokio::main(flavor = "current_thread")]
    async fn try_ask(
        &self,
        hits: u32,
        descriptors: &[RateLimitDescriptor],
    ) -> tonic::Result<RateLimitResponse> {
        let mut request = RateLimitRequest::default();
        (request.domain, request.hits_addend) = ("shop".into(), hits);
        request.descriptors = descriptors.to_vec();
        let mut client = RateLimitServiceClient::connect(format!("http://{}", self.address))
            .await
            .unwrap();
        Ok(client.should_rate_limit(request).await?.into_inner())
    }

    /// Whether the request is allowed, and what remains of each descriptor.
    fn ask(&self, hits: u32, descriptors: &[RateLimitDescriptor]) -> (bool, Vec<u32>) {
        let response = self.try_ask(hits, descriptors).unwrap();
        let remaining = response
            .statuses
            .iter()
            .map(|status| status.limit_remaining);
        (response.overall_code() == Code::Ok, remaining.collect())
    }
}

fn descriptor(key: &str, value: &str) -> RateLimitDescriptor {
    let mut descriptor = RateLimitDescriptor::default();
    let entry = descriptor.entries.push_mut(Default::default());
    (entry.key, entry.value) = (key.into(), value.into());
    descriptor
}

fn alice() -> RateLimitDescriptor {
    descriptor("user", "alice")
}

fn with_hits(mut descriptor: RateLimitDescriptor, hits: i64) -> RateLimitDescriptor {
    descriptor.hits_addend.insert(Default::default()).value = hits.unsigned_abs();
    descriptor.is_negative_hits = hits < 0;
    descriptor
}

#[test]
fn hits_are_one_by_default_and_a_descriptors_own_check_or_refund() {
    let service = Service::start();
    assert_eq!(service.ask(0, &[alice()]), (true, vec![9]));
    assert_eq!(service.ask(3, &[alice()]), (true, vec![6]));
    assert_eq!(service.ask(3, &[with_hits(alice(), 2)]), (true, vec![4]));
    assert_eq!(service.ask(0, &[with_hits(alice(), 5)]), (false, vec![4]));
    assert_eq!(service.ask(3, &[with_hits(alice(), 0)]), (true, vec![4]));
    assert_eq!(service.ask(0, &[with_hits(alice(), -3)]), (true, vec![7]));
}

#[test]
fn a_cost_that_is_reported_afterwards_uses_up_the_quota_even_if_it_does_not_fit() {
    let service = Service::start();
    let may_start = || service.ask(0, &[with_hits(alice(), 0)]).0;
    for _ in 0..2 {
        assert!(may_start());
        service.ask(0, &[with_hits(alice(), 7)]);
    }
    assert!(!may_start());
}

#[test]
fn a_refusal_has_the_headers_and_body_and_charges_no_other_descriptor() {
    let service = Service::start();
    service.ask(10, &[alice()]);
    let response = service
        .try_ask(1, &[descriptor("user", "bob"), alice()])
        .unwrap();
    let codes: Vec<_> = response
        .statuses
        .iter()
        .map(|status| status.code())
        .collect();
    assert_eq!(
        (response.overall_code(), codes),
        (Code::OverLimit, vec![Code::Ok, Code::OverLimit])
    );
    let limit = response.statuses[1].current_limit.as_ref().unwrap();
    assert_eq!(
        (
            &*limit.name,
            limit.requests_per_unit,
            limit.unit().as_str_name()
        ),
        ("per-user", 10, "YEAR")
    );
    let names: Vec<_> = response
        .response_headers_to_add
        .iter()
        .map(|header| &*header.key)
        .collect();
    assert!(
        ["retry-after", "content-type", "ratelimit"]
            .iter()
            .all(|name| names.contains(name))
    );
    let body: serde_json::Value = serde_json::from_slice(&response.raw_body).unwrap();
    assert_eq!(body["policy"], "shop.per-user");
    assert_eq!(
        service.ask(1, &[descriptor("user", "bob")]),
        (true, vec![9])
    );
}

#[test]
fn unlimited_replaced_shadow_zero_and_unknown_descriptors() {
    let service = Service::start();
    assert_eq!(
        service.ask(99, &[alice(), descriptor("partner", "p")]),
        (true, vec![0, u32::MAX])
    );
    assert_eq!(
        service.ask(1, &[alice(), descriptor("other", "x")]),
        (true, vec![9, 0])
    );
    assert!(!service.ask(1, &[descriptor("user", "banned")]).0);
    for over in [false, true] {
        let response = service.try_ask(1, &[descriptor("trial", "t")]).unwrap();
        assert_eq!(
            (
                response.overall_code(),
                response.statuses[0].shadow_over_limit
            ),
            (Code::Ok, over)
        );
    }
}

#[test]
fn a_value_of_any_length_is_counted() {
    let service = Service::start();
    for value in [String::new(), "x".repeat(60_000)] {
        assert_eq!(
            service.ask(10, &[descriptor("user", &value)]),
            (true, vec![0])
        );
        assert!(!service.ask(1, &[descriptor("user", &value)]).0);
    }
}

#[test]
fn a_limit_that_envoy_sends_along_is_kept_if_declared_and_else_named() {
    let service = Service::start();
    let sent = |count| {
        let mut descriptor = alice();
        let limit = descriptor.limit.insert(Default::default());
        (limit.requests_per_unit, limit.unit) = (count, 6);
        [descriptor]
    };
    assert_eq!(service.ask(2, &sent(2)), (true, vec![0]));
    assert!(
        service
            .try_ask(1, &sent(3))
            .unwrap_err()
            .message()
            .contains("3/365day")
    );
}

#[test]
fn an_empty_or_oversized_call_is_an_error() {
    let service = Service::start();
    for descriptors in [
        vec![],
        vec![alice(); 65],
        vec![descriptor("user", &"x".repeat(2 << 20))],
    ] {
        assert!(service.try_ask(1, &descriptors).is_err());
    }
    assert_eq!(service.ask(1, &[alice()]), (true, vec![9]));
}

#[test]
fn a_call_whose_message_never_arrives_is_ended() {
    let service = Service::start();
    let frame = |kind: u8, flags: u8, stream: u8, payload: &[u8]| {
        [
            &[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream],
            payload,
        ]
        .concat()
    };
    let path = b"/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
    // In HPACK: POST, http, and the path as a literal.
    let head = [&[0x83, 0x86, 0x04, path.len() as u8], &path[..]].concat();
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
    let (settings, headers, end_of_headers, end_of_stream) = (4, 1, 4, 1);
    let start = [
        preface,
        frame(settings, 0, 0, &[]),
        frame(headers, end_of_headers, 1, &head),
    ];
    let mut stream = send_raw(service.address, &start.concat());

    assert_eq!(service.ask(1, &[alice()]), (true, vec![9]));
    let mut frame = [0; 9];
    while frame[3] != headers {
        stream.read_exact(&mut frame).unwrap();
        let mut payload = vec![0; u16::from_be_bytes([frame[1], frame[2]]).into()];
        stream.read_exact(&mut payload).unwrap();
    }
    assert_ne!(frame[4] & end_of_stream, 0);
}

#[test]
fn a_changed_or_added_file_is_reloaded_and_keeps_the_counts() {
    let service = Service::start();
    service.ask(8, &[alice()]);
    service
        .node
        .write("limits/shop.yaml", &SHOP.replace(": 10", ": 20"));
    wait_until("the limit is raised", || {
        service.ask(0, &[with_hits(alice(), 0)]).1 == [12]
    });
    let more = "{domain: shop, descriptors: [{key: more, rate_limit: {unit: year, requests_per_unit: 0}}]}";
    service.node.write("limits/more.yaml", more);
    wait_until("the new file is read", || {
        !service.ask(1, &[descriptor("more", "x")]).0
    });
}

#[test]
#[ignore = "needs grpcurl"]
fn health_is_serving_until_the_node_drains() {
    let address = free_address();
    let toml = format!(
        "[serve]\ndrain = \"1h\"\n[envoy]\nlisten = \"{address}\"\nfiles = [\"shop.yaml\"]\n"
    );
    let mut node = Lone::prepare(&toml);
    node.write("shop.yaml", SHOP);
    node.write(
        "health.proto",
        "syntax = 'proto3'; package grpc.health.v1;
         message Ask { string service = 1; } message Told { int32 status = 1; }
         service Health { rpc Check(Ask) returns (Told); }",
    );
    node.start();
    let has_status = |status: u8| {
        let mut grpcurl = Command::new("grpcurl");
        grpcurl
            .current_dir(node.directory.path())
            .args(["-plaintext", "-proto", "health.proto"]);
        let told = succeed(grpcurl.args([&address.to_string(), "grpc.health.v1.Health/Check"]));
        told.contains(&format!("\"status\": {status}"))
    };
    wait_until("it is SERVING", || has_status(1));
    node.signal(Signal::TERM);
    wait_until("it is NOT_SERVING", || has_status(2));
}
