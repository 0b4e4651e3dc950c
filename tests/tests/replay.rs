//! `driftgate replay` and `driftgate demo`, as a user runs them.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use driftgate_sim::{Scenario, Simulation};
use driftgate_tests::{Cluster, binary};
use serde_json::Value;
use tempfile::TempDir;

const PER_HOUR: &str = "[[policy]]\nname = 'api'\nlimit = '30/h'\n";

struct Files(TempDir);

impl Files {
    fn new(config: &str, trace: &str) -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        std::fs::write(files.0.path().join("node.toml"), config).unwrap();
        std::fs::write(files.0.path().join("trace.csv"), trace).unwrap();
        files
    }

    fn replay(&self, trace: impl AsRef<Path>, options: &[&str]) -> Output {
        let mut command = Command::new(binary());
        command
            .current_dir(&self.0)
            .arg("replay")
            .arg(trace.as_ref())
            .args(["--config", "node.toml"]);
        command.args(options).output().unwrap()
    }

    /// The JSON of a replay that must pass.
    fn passed(&self, trace: impl AsRef<Path>, options: &[&str]) -> Value {
        let output = self.replay(trace, &[options, &["--json"]].concat());
        assert!(output.status.success(), "{}", all_text(&output));
        let result: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(result["within_bound"], true);
        result
    }
}

fn all_text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stderr[..], &output.stdout[..]].concat()).into()
}

fn count(result: &Value, what: &str) -> u64 {
    result["requests"][what].as_u64().unwrap()
}

/// `greedy` sends 90 requests within a second, and `modest` 5.
fn flood() -> String {
    let rows = (0..95).map(|row| {
        format!(
            "{},{}\n",
            f64::from(row) / 100.0,
            if row % 19 == 0 { "modest" } else { "greedy" }
        )
    });
    "time,key\n".to_owned() + &rows.collect::<String>()
}

fn urls(cluster: &Cluster) -> String {
    cluster
        .nodes
        .iter()
        .map(|node| node.url())
        .collect::<Vec<_>>()
        .join(",")
}

fn real_trace(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../shared/traces")
        .join(name)
}

#[test]
fn the_demo_serves_conforming_clients_and_holds_the_abusive_one() {
    let output = Command::new(binary()).arg("demo").output().unwrap();
    let text = all_text(&output);
    assert!(
        output.status.success() && text.contains("Within the bound"),
        "{text}"
    );
    let figures = |client: &str| -> [u64; 4] {
        let row = text.lines().find(|line| line.starts_with(client)).unwrap();
        row.split_whitespace()
            .filter_map(|word| word.parse().ok())
            .rev()
            .take(4)
            .collect::<Vec<_>>()
            .try_into()
            .unwrap()
    };
    for client in ["polite", "lopsided"] {
        let [_, _, admitted, offered] = figures(client);
        assert!(admitted * 100 >= offered * 95, "{text}");
    }
    let [bound, central, admitted, offered] = figures("abusive");
    assert!(
        offered == 8000 && admitted <= bound && admitted * 10 >= central * 9,
        "{text}"
    );
}

#[test]
fn a_replay_names_the_clients_refused_and_the_lines_left_out() {
    let output = Files::new(PER_HOUR, &(flood() + "later,greedy\n")).replay("trace.csv", &[]);
    let text = all_text(&output);
    assert!(
        output.status.success() && text.contains("trace.csv:97: `later` is not"),
        "{text}"
    );
    assert!(
        text.contains("\ngreedy ") && !text.contains("modest"),
        "{text}"
    );
}

#[test]
fn a_day_with_two_busy_moments_is_not_waited_out() {
    let trace = "time,key\n".to_owned() + &"0,a\n".repeat(5) + &"86400,a\n".repeat(5);
    let result =
        Files::new("[[policy]]\nname = 'api'\nlimit = '5/s'", &trace).passed("trace.csv", &[]);
    assert!(
        result["speed"] == 1.0 && count(&result, "central") >= 8,
        "{result}"
    );
}

#[test]
fn several_policies_are_charged_together_each_at_its_own_cost() {
    let config = format!(
        "{PER_HOUR}[[policy]]\nname = 'tokens'\nlimit = '1000/h'\novershoot = 0\nshadow = true"
    );
    let rows: String = (0..20)
        .map(|row| format!("{},60,40\n", f64::from(row) / 20.0))
        .collect();
    let result = Files::new(&config, &format!("time,in,out\n{rows}"))
        .passed("trace.csv", &["--cost", "tokens=in+out"]);
    let tokens = |rule: usize, what: &str| result["rules"][rule]["tokens"][what].as_u64().unwrap();
    assert_eq!(
        [
            tokens(0, "offered"),
            tokens(0, "central"),
            tokens(1, "offered"),
            tokens(1, "central")
        ],
        [20, 10, 2000, 1000]
    );
    assert!((1..=10).contains(&count(&result, "admitted")));
}

#[test]
fn running_nodes_are_judged_without_spending_real_quota() {
    let cluster = Cluster::start(3, PER_HOUR);
    let files = Files::new(PER_HOUR, &flood());
    let result = files.passed("trace.csv", &["--url", &urls(&cluster)]);
    assert!((30..=38).contains(&count(&result, "admitted")), "{result}");
    assert_eq!(result["refused_most"][0]["key"], "greedy");
    assert!(result["chatter"]["messages"].as_u64().unwrap() > 0);
    assert_eq!(cluster.nodes[0].admitted("api", "greedy", 5), 5);

    let other = Files::new(&PER_HOUR.replace("30/h", "40/h"), &flood())
        .replay("trace.csv", &["--url", &urls(&cluster)]);
    assert_eq!(other.status.code(), Some(2));
    assert!(
        all_text(&other).contains("is token-bucket 30/h, burst 30"),
        "{}",
        all_text(&other)
    );
}

#[test]
fn nodes_that_are_not_one_cluster_break_the_bound() {
    let apart = [Cluster::start(1, PER_HOUR), Cluster::start(1, PER_HOUR)];
    let output = Files::new(PER_HOUR, &flood()).replay(
        "trace.csv",
        &["--url", &urls(&apart[0]), "--url", &urls(&apart[1])],
    );
    assert_eq!(output.status.code(), Some(1));
    assert!(
        all_text(&output).contains("Under api, greedy got 2"),
        "{}",
        all_text(&output)
    );
}

#[test]
fn wrong_options_are_refused_with_their_cause() {
    let files = Files::new(
        &format!("{PER_HOUR}[[policy]]\nname = 'slots'\nlimit = '3'\nalgorithm = 'concurrency'"),
        &flood(),
    );
    for (options, cause) in [
        (
            ["--policy", "apj"],
            "there is no policy `apj`; there are `api`, `slots`",
        ),
        (
            ["--policy", "slots"],
            "a trace does not say how long its requests last",
        ),
        (["--cost", "apj=2"], "`apj` is not one of the policies"),
        (["--key", "user"], "there is no key column `user`"),
        (["--speed", "0"], "expected a number from 0.01"),
        (["--url", "ftp://127.0.0.1"], "is not a URL such as"),
    ] {
        let output = files.replay("trace.csv", &options);
        assert!(
            output.status.code() == Some(2) && all_text(&output).contains(cause),
            "{}",
            all_text(&output)
        );
    }
}

#[test]
fn the_simulator_agrees_with_a_real_cluster() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut trace = "time,key,node\n".to_owned();
    for row in 0..3000 {
        // Cubing makes a few keys far busier than their limit, and leaves most below it.
        let (key, node) = ((rng.f64().powi(3) * 40.0) as u32, rng.u32(0..3));
        writeln!(
            trace,
            "{},client-{key},local-{node}",
            f64::from(row) / 500.0
        )
        .unwrap();
    }
    // Refill is slow, so that a stall of this machine barely changes what there is to admit.
    let policy = "[[policy]]\nname = 'api'\nlimit = '60/min'\n";
    let files = Files::new(policy, &trace);
    let real = count(&files.passed("trace.csv", &["--speed", "1"]), "admitted");

    let scenario = files.0.path().join("scenario.toml");
    let fleet = "region = [{ name = 'local', nodes = 3 }]\nnetwork = { delay = '100us' }\ntraffic = [{ trace = 'trace.csv' }]\n";
    std::fs::write(&scenario, format!("{fleet}{policy}")).unwrap();
    let simulated = Simulation::new(&Scenario::load(scenario).unwrap())
        .unwrap()
        .run()
        .measures
        .requests
        .admitted;

    println!("real {real}, simulated {simulated}");
    assert!(
        real < 2400 && real.abs_diff(simulated) * 50 <= real,
        "real {real}, simulated {simulated}"
    );
}

/// Replays a whole file at the default pace. The limits are tight enough to refuse some of it.
fn real_trace_stays_within_the_bound(name: &str, config: &str, options: &[&str], requests: u64) {
    let result = Files::new(config, "").passed(real_trace(name), options);
    println!("{name}: {result:#}");
    let (admitted, central) = (count(&result, "admitted"), count(&result, "central"));
    assert_eq!(
        (count(&result, "offered"), &result["unreadable_lines"]),
        (requests, &0.into())
    );
    assert!(result["central_as_written"].as_u64().unwrap() < requests * 99 / 100);
    assert!(admitted * 100 >= central * 98, "{admitted} of {central}");
}

#[test]
#[ignore = "needs the real traces"]
fn the_nasa_log_stays_within_the_bound() {
    real_trace_stays_within_the_bound(
        "nasa-1995-08-01.tsv",
        "[[policy]]\nname = 'api'\nlimit = '6/min'",
        &[],
        30_969,
    );
}

#[test]
#[ignore = "needs the real traces"]
fn the_apache_log_stays_within_the_bound() {
    real_trace_stays_within_the_bound(
        "apache-combined.log",
        "[[policy]]\nname = 'api'\nlimit = '15/min'",
        &[],
        10_000,
    );
}

#[test]
#[ignore = "needs the real traces"]
fn the_llm_trace_stays_within_a_request_limit_and_a_token_limit_together() {
    let config = "[[policy]]\nname = 'requests'\nlimit = '150/min'\n[[policy]]\nname = 'tokens'\nlimit = '300000/min'";
    real_trace_stays_within_the_bound(
        "llm-code.csv",
        config,
        &["--cost", "tokens=ContextTokens+GeneratedTokens"],
        8819,
    );
}

#[test]
#[ignore = "needs the real traces"]
fn three_processes_hold_one_limit_on_a_real_access_log() {
    // Three and a half days pass in seconds, so each client gets little more than one burst.
    let cluster = Cluster::start(3, PER_HOUR);
    let options = ["--url", &urls(&cluster), "--speed", "20000"];
    let result = Files::new(PER_HOUR, "").passed(real_trace("apache-combined.log"), &options);
    println!("{result:#}");
    let (admitted, central) = (count(&result, "admitted"), count(&result, "central"));
    assert!(
        central < 9000 && admitted * 100 >= central * 98,
        "{admitted} of {central}"
    );
}
