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
