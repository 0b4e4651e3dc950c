//! `driftgate sim`, as a user runs it.

use std::fs;
use std::path::Path;
use std::process::Command;

const SCENARIO: &str = r#"
duration = "20s"
region = [{ name = "us", nodes = 2 }, { name = "eu", nodes = 2 }]
link = [{ between = ["us", "eu"], delay = "40ms", loss = "5%" }]
policy = [{ name = "api", limit = "20/s" }]
traffic = [{ trace = "requests.csv" }, { rate = "200/s", keys = 20, zipf = 1.0, arrivals = "poisson" }]
fault = [{ kind = "crash", nodes = ["eu-0"], at = "5s", until = "9s" }]
"#;
const TRACE: &str = "time,key,node,cost\n1.5,ann,eu-0,2\n6,ann,eu-0,\n";

/// The exit status, stdout and stderr.
fn sim(directory: &Path, args: &[&str]) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_driftgate"));
    let output = command
        .current_dir(directory)
        .arg("sim")
        .args(args)
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code(),
        text(output.stdout),
        text(output.stderr),
    )
}

fn project() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("in")).unwrap();
    fs::write(directory.path().join("in/s.toml"), SCENARIO).unwrap();
    fs::write(directory.path().join("in/requests.csv"), TRACE).unwrap();
    directory
}

#[test]
fn two_processes_write_the_same_bytes_and_another_seed_does_not() {
    let project = project();
    let run = |seed| {
        let (status, json, log) = sim(
            project.path(),
            &[
                "in/s.toml",
                "--json",
                "--decisions",
                "d.csv",
                "--seed",
                seed,
            ],
        );
        assert_eq!(status, Some(0), "{log}");
        (
            json,
            fs::read_to_string(project.path().join("d.csv")).unwrap(),
        )
    };
    let (json, decisions) = run("5");
    assert_eq!(run("5"), (json.clone(), decisions.clone()));
    assert_ne!(run("6").1, decisions);

    let summary: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!(
        summary["requests"]["offered"],
        decisions.lines().count() - 1
    );
    assert!(decisions.contains("1.500000000,1.500000000,eu-0,api,ann,2,1\n"));
    assert!(decisions.contains("6.000000000,6.000000000,eu-1,api,ann,1,1\n"));
}

#[test]
fn a_wrong_scenario_exits_2_with_its_file_and_line() {
    let project = project();
    fs::write(
        project.path().join("in/s.toml"),
        SCENARIO.replace("eu-0", "eu-7"),
    )
    .unwrap();
    let (status, _, log) = sim(project.path(), &["in/s.toml"]);
    assert_eq!(status, Some(2));
    assert!(
        log.contains("s.toml, line 7") && log.contains("\"eu-7\" is not"),
        "{log}"
    );
}

#[test]
fn the_decisions_never_overwrite_an_input() {
    let project = project();
    let (status, ..) = sim(
        project.path(),
        &["in/s.toml", "--decisions", "in/../in/requests.csv"],
    );
    assert_eq!(status, Some(2));
    assert_eq!(
        fs::read_to_string(project.path().join("in/requests.csv")).unwrap(),
        TRACE
    );
}

#[test]
fn ready_scenarios_targets_and_the_swarm_need_no_files() {
    let empty = tempfile::tempdir().unwrap();
    for (args, expected) in [
        (&["--list"][..], "retry-storm"),
        (&["failover"], "eu-0 is taken over"),
        (
            &["--targets", "burst-everywhere", "5/min", "--nodes", "4"],
            "≤ 10%",
        ),
        (&["--swarm", "3"], "Seeds 1 to 3 kept the bound"),
        (&["--swarm", "1", "--seed", "9", "--print"], "seed = 9"),
    ] {
        let (status, output, log) = sim(empty.path(), args);
        assert_eq!(status, Some(0), "{log}");
        assert!(output.contains(expected), "{output}");
    }
}
