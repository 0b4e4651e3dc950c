//! The command's frame, as a shell sees it.

use std::process::{Command, Output};

fn driftgate(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_driftgate"));
    command.args(args);
    command
}

fn run(args: &[&str]) -> Output {
    driftgate(args).output().unwrap()
}

fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

#[test]
fn bad_usage_exits_2_and_leaves_stdout_empty() {
    for args in [
        &[][..],
        &["no-such-command"],
        &["completions", "no-such-shell"],
        &["completions", "bash", "--log", "driftgate=loud"],
    ] {
        let output = run(args);
        assert_eq!(output.status.code(), Some(2), "{args:?}");
        assert_eq!(text(&output.stdout), "", "{args:?}");
        assert_ne!(text(&output.stderr), "", "{args:?}");
    }
}

#[test]
fn completions_name_the_options() {
    for shell in ["bash", "zsh", "fish"] {
        let output = run(&["completions", shell]);
        assert!(output.status.success(), "{}", text(&output.stderr));
        assert!(text(&output.stdout).contains("log-format"), "{shell}");
    }
}

#[test]
fn a_closed_stdout_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = driftgate(&["completions", "bash"]);
    let output = command.stdout(writer).output().unwrap();
    assert_eq!(text(&output.stderr), "");
    assert!(output.status.success());
}

#[test]
fn keygen_prints_a_new_secret_each_time() {
    let [first, second] = [(); 2].map(|()| run(&["keygen"]).stdout);
    assert!(text(&first).parse::<driftgate::Secret>().is_ok());
    assert_ne!(first, second);
}

#[test]
fn check_config_and_serve_name_the_fault_in_a_bad_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("node.toml");
    let policy = "[[policy]]\nname = \"api\"\nlimit = \"5/s\"\n";
    std::fs::write(directory.path().join("short"), "hunter2").unwrap();
    for (rest, named) in [
        ("brust = 5", "line 4"),
        ("[serve]\nmax_connections = 0", "line 5"),
        ("[serve]\ncheck_token_file = \"short\"", "at least 16"),
        ("[cluster]\nsecret_file = \"missing.key\"", "missing.key"),
        ("[envoy]", "`files`"),
        ("[envoy]\nfiles = [\"missing.yaml\"]", "missing.yaml"),
    ] {
        std::fs::write(&path, format!("{policy}{rest}\n")).unwrap();
        for command in ["check-config", "serve"] {
            let output = run(&[command, "--config", path.to_str().unwrap()]);
            assert_eq!(output.status.code(), Some(2), "{command}: {rest}");
            let error = text(&output.stderr);
            assert!(
                error.contains(named) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
