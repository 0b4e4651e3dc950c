//! Other people's clients and parsers against a real cluster.

use std::path::Path;
use std::process::Command;

use driftgate_tests::Cluster;
use serde_json::{Value, json};

const ONE_TOKEN: &str = "[[policy]]\nname = 'api'\nlimit = '1/4s'\n";
const CHECK: &str = r#"{"policy":"api","key":"alice"}"#;

/// Runs a program with the libraries of `.ci/install/http-clients.sh`, and gives stdout and stderr.
fn run(program: &str, arguments: &[&str]) -> (String, String) {
    let tools = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/tools");
    let output = Command::new(program)
        .args(arguments)
        .current_dir(tools.join("node"))
        .env("PYTHONPATH", tools.join("python"))
        .env("NO_PROXY", "*")
        .output()
        .unwrap_or_else(|error| panic!("{program}: {error}; run .ci/install/http-clients.sh"));
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{program}: {out}{err}");
    (out, err)
}

fn python(script: &str, arguments: &[&str]) -> Value {
    serde_json::from_str(&run("python3", &[&["-c", script], arguments].concat()).0).unwrap()
}

fn javascript(script: &str, arguments: &[&str]) -> Value {
    let arguments = [&["--input-type=module", "-e", script], arguments].concat();
    serde_json::from_str(&run("node", &arguments).0).unwrap()
}

/// The check URL of each node. A client that calls them in turn takes the one token from the
/// first, and is refused by each of the others.
fn three_nodes() -> (Cluster, [String; 3]) {
    let cluster = Cluster::start(3, ONE_TOKEN);
    let urls = [0, 1, 2].map(|node| format!("{}/v1/check", cluster.nodes[node].url()));
    (cluster, urls)
}

#[test]
#[ignore = "needs curl"]
fn curl_succeeds_on_its_first_retry() {
    let (_cluster, [a, b, c]) = three_nodes();
    let options = "--no-progress-meter --fail --retry 1 -H Content-Type:application/json -w status=%{http_code}";
    let options: Vec<&str> = options
        .split(' ')
        .chain(["-d", CHECK, &a, &b, &c])
        .collect();
    let (out, err) = run("curl", &options);
    assert_eq!(out.matches("status=200").count(), 3, "{out}{err}");
    assert_eq!(err.matches("Will retry in").count(), 2, "{out}{err}");
}

#[test]
#[ignore = "needs urllib3"]
fn urllib3_succeeds_on_its_first_retry() {
    let script = "
import json, sys, urllib3
retry = urllib3.Retry(total=1, allowed_methods=['POST'])
replies = [urllib3.request('POST', url, json=json.loads(sys.argv[1]), retries=retry) for url in sys.argv[2:]]
print(json.dumps([[reply.status, len(reply.retries.history)] for reply in replies]))";
    let (_cluster, [a, b, c]) = three_nodes();
    assert_eq!(
        python(script, &[CHECK, &a, &b, &c]),
        json!([[200, 0], [200, 1], [200, 1]])
    );
}

#[test]
#[ignore = "needs got"]
fn got_succeeds_on_its_first_retry() {
    let script = "
        import got from 'got';
        const [check, ...urls] = process.argv.slice(1), replies = [];
        for (const url of urls) {
            const reply = await got.post(url, { json: JSON.parse(check), retry: { limit: 1, methods: ['POST'] } });
            replies.push([reply.statusCode, reply.retryCount]);
        }
        console.log(JSON.stringify(replies));";
    let (_cluster, [a, b, c]) = three_nodes();
    assert_eq!(
        javascript(script, &[CHECK, &a, &b, &c]),
        json!([[200, 0], [200, 1], [200, 1]])
    );
}

#[test]
#[ignore = "needs http-sf and ratelimit-header-parser"]
fn independent_parsers_read_every_dialect() {
    const ODD: &str = r#"by "size", \ ;r=1"#;
    let policies = format!(
        "[[policy]]\nname = 'api'\nlimit = '20/day'\n\
         [[policy]]\nname = '{ODD}'\nlimit = '500/day'\nunit = 'content-bytes'"
    );
    let dialects = "headers = ['three-field', 'structured', 'legacy-unix']";
    let cluster = Cluster::builder(1, &policies).http_keys(dialects).start();
    let charges = json!([{"policy": "api", "key": "k", "cost": 13}, {"policy": ODD, "key": "k", "cost": 100}]);

    for status in [200, 429] {
        let reply = cluster.nodes[0].post("/v1/check", &charges);
        assert_eq!(reply.status, status);

        let script = "
import json, sys, http_sf
print(json.dumps([http_sf.parse(field.encode(), tltype='list') for field in sys.argv[1:]]))";
        let fields = ["ratelimit", "ratelimit-policy"].map(|name| reply.header(name).unwrap());
        let lists = python(script, &fields);
        let time = |member: usize| &lists[0][member][1]["t"];
        let expected = json!([
            [["api", {"r": 7, "t": time(0), "a": 7, "w": time(0)}], [ODD, {"r": 400, "t": time(1), "a": 400, "w": time(1)}]],
            [["api", {"q": 20, "w": 86400}], [ODD, {"q": 500, "w": 86400, "qu": "content-bytes"}]],
        ]);
        assert_eq!(lists, expected);

        let script = "
            import { getRateLimits } from 'ratelimit-header-parser';
            const limits = getRateLimits(JSON.parse(process.argv[1]));
            console.log(JSON.stringify(limits.map(l => [l.limit, l.remaining, l.reset > new Date()])));";
        let text = |(name, value): (&ureq::http::HeaderName, &ureq::http::HeaderValue)| {
            (name.to_string(), Value::from(value.to_str().unwrap()))
        };
        let headers = Value::Object(reply.headers.iter().map(text).collect());
        // The tightest quota comes once in each dialect.
        let expected = json!([
            [20, 7, true],
            [20, 7, true],
            [20, 7, true],
            [500, 400, true]
        ]);
        assert_eq!(javascript(script, &[&headers.to_string()]), expected);
    }
}
