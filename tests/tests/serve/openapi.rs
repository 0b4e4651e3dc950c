//! The OpenAPI description that the daemon serves, against what the daemon does.

use std::collections::BTreeSet;

use boon::{Compiler, Schemas};
use driftgate_tests::{Cluster, Daemon, Reply};
use serde_json::{Value, json};

use crate::support::*;

const POLICIES: &str = r#"
[[policy]]
name = "api"
limit = "5/day"
max_wait = "5s"

[[policy]]
name = "trial"
limit = "0/day"
shadow = true
"#;

struct Description<'a> {
    node: &'a Daemon,
    document: Value,
    called: BTreeSet<String>,
}

impl Description<'_> {
    /// The pointer to what `pointer` holds or refers to.
    fn follow(&self, pointer: String) -> String {
        let found = self
            .document
            .pointer(&pointer)
            .unwrap_or_else(|| panic!("{pointer} is not described"));
        found["$ref"]
            .as_str()
            .map_or(pointer, |target| target[1..].to_owned())
    }

    fn validate(&self, pointer: &str, value: &Value) -> Result<(), String> {
        let (mut compiler, mut schemas) = (Compiler::new(), Schemas::new());
        compiler
            .add_resource("urn:openapi", self.document.clone())
            .unwrap();
        let schema = compiler
            .compile(&format!("urn:openapi#{pointer}"), &mut schemas)
            .unwrap();
        schemas
            .validate(value, schema)
            .map_err(|error| format!("{value}: {error:#}"))
    }

    /// Makes a call that must get `status`, and checks both ways against the description.
    #[track_caller]
    fn call(&mut self, path: &str, body: Option<Value>, status: u16) -> Reply {
        let method = if body.is_some() { "post" } else { "get" };
        let operation = format!("/paths/{}/{method}", path.replace('/', "~1"));
        let bearer = format!("Bearer {OPERATOR_TOKEN}");
        let headers = [
            ("authorization", &*bearer),
            ("x-forwarded-method", "GET"),
            ("x-forwarded-uri", "/"),
            ("x-forwarded-for", "192.0.2.1"),
        ];
        let text = body.as_ref().map(Value::to_string).unwrap_or_default();
        let reply = request(
            &method.to_uppercase(),
            &(self.node.url() + path),
            &headers,
            &text,
        );
        assert_eq!(reply.status, status, "{path}: {reply:?}");

        if let Some(body) = &body {
            let described = self.follow(format!("{operation}/requestBody"));
            let valid = self.validate(
                &format!("{described}/content/application~1json/schema"),
                body,
            );
            assert_eq!(valid.is_ok(), status != 400, "{path}: {valid:?}");
        }
        let exact = format!("{operation}/responses/{status}");
        let range = format!("{operation}/responses/{}XX", status / 100);
        let response = self.follow(if self.document.pointer(&exact).is_some() {
            exact
        } else {
            range
        });
        let described = self.document.pointer(&response).unwrap();
        for name in described["headers"]
            .as_object()
            .into_iter()
            .flat_map(|headers| headers.keys())
        {
            assert!(
                reply.header(name).is_some(),
                "{path} {status} has no {name}"
            );
        }
        let media_type = reply
            .header("content-type")
            .and_then(|value| value.split(';').next());
        assert_eq!(
            media_type.is_some(),
            described["content"].is_object(),
            "{path} {status}"
        );
        if let Some(media_type) = media_type {
            let content = self.follow(format!(
                "{response}/content/{}",
                media_type.replace('/', "~1")
            ));
            if media_type.ends_with("json") {
                self.validate(&format!("{content}/schema"), &reply.json())
                    .unwrap();
            }
        }
        self.called.insert(path.to_owned());
        reply
    }
}

#[test]
fn every_described_path_answers_as_described() {
    let mut cluster = Cluster::builder(2, POLICIES).prepare();
    cluster.nodes[0].set_env("DRIFTGATE_OPERATOR_TOKEN", OPERATOR_TOKEN);
    cluster.start_all();
    let node = &cluster.nodes[0];
    let document = serde_saphyr::from_str(&node.get("/openapi.yaml").body).unwrap();
    let mut api = Description {
        node,
        document,
        called: BTreeSet::new(),
    };
    let ask =
        |policy: &str, key: &str, cost: u64| json!({ "policy": policy, "key": key, "cost": cost });

    for path in ["/v1/peek", "/v1/check", "/v1/reserve"] {
        api.call(
            path,
            Some(json!([ask("api", path, 1), ask("trial", path, 1)])),
            200,
        );
        api.call("/v1/check", Some(ask("api", path, 3)), 200);
        api.call(path, Some(ask("api", path, 5)), 429);
        api.call(path, Some(ask("nothing", path, 1)), 404);
        api.call(path, Some(json!({ "policy": "api" })), 400);
    }
    for path in ["/v1/settle", "/v1/refund", "/v1/release"] {
        let reserved = api
            .call("/v1/reserve", Some(ask("api", path, 1)), 200)
            .json();
        let mut body = json!({ "reservation": reserved["reservation"] });
        if path == "/v1/settle" {
            body["cost"] = json!(2);
        }
        api.call(path, Some(body.clone()), 204);
        api.call(path, Some(body), 404);
        api.call(path, Some(json!({})), 400);
    }
    api.call(
        "/v1/batch",
        Some(json!([ask("api", "b", 5), ask("api", "b", 5)])),
        200,
    );

    let forward_auth = [
        "/v1/forward-auth",
        "/v1/forward-auth/sized",
        "/v1/forward-auth/nginx",
    ];
    for path in forward_auth.iter().cycle().take(5) {
        api.call(path, None, 200);
    }
    for (path, status) in forward_auth.into_iter().zip([429, 429, 403]) {
        api.call(path, None, status);
    }

    let key = json!({ "policy": "api", "key": "b" });
    api.call("/v1/operator/inspect", Some(key.clone()), 200);
    api.call("/v1/operator/reset", Some(key), 204);
    api.call(
        "/v1/operator/forget",
        Some(json!({ "member": "nobody" })),
        409,
    );
    for path in [
        "/",
        "/v1/status",
        "/metrics",
        "/readyz",
        "/healthz",
        "/openapi.yaml",
    ] {
        api.call(path, None, 200);
    }

    let described = api.document["paths"].as_object().unwrap().keys().cloned();
    assert_eq!(api.called, described.collect());
}
