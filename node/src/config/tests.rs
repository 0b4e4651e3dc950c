use std::{fs, time::Duration};

use super::*;

const FILE: &str = r#"[cluster]
listen = "127.0.0.1:7946"
seeds = ["127.0.0.1:7946", "peers.internal:7947"]
secret_file = "cluster.key"
drift_window = "1s"

[[policy]]
name = "api"
limit = "600/min"

[[policy]]
name = "login"
limit = "5/min"
burst = 3

[policy.overrides]
alice = "10/min"
bob = "20/min"
"#;

fn load(text: impl AsRef<[u8]>, environment: &[(&str, &str)]) -> Result<Config, ConfigError> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("driftgate.toml");
    fs::write(&path, text).unwrap();
    let owned = |(name, text): &(&str, &str)| (name.to_string(), text.to_string());
    Config::load_in(&path, &environment.iter().map(owned).collect::<Vec<_>>())
}

#[test]
fn every_kind_of_mistake_names_its_line() {
    for (from, to, line, cause) in [
        ("drift_window", "drift_windw", 5, "drift_windw"),
        ("\"1s\"", "\"1\"", 5, "unit"),
        ("\"1s\"", "\"1ms\"", 5, "drift_window"),
        ("\"1s\"", "\"20s\"", 1, "failover_after"),
        ("= \"127.0.0.1:7946", "= \":7946", 2, "IP address and port"),
        (":7947", "", 3, "host and port"),
        ("\"600/min\"", "\"600/min", 9, "string"),
        ("\"5/min\"", "\"often\"", 13, "often"),
        ("burst = 3", "burst = 0", 14, "burst"),
        ("\"login\"", "\"api\"", 12, "another policy"),
        ("limit = \"5/min\"", "", 11, "limit"),
        ("\"20/min\"", "{ plan = \"gold\" }", 18, "gold"),
    ] {
        let error = load(FILE.replace(from, to), &[]).unwrap_err();
        assert_eq!(error.line(), Some(line), "{error}");
        let text = error.to_string();
        assert!(text.contains("driftgate.toml, line"), "{text}");
        assert!(text.contains(cause), "{text}");
    }
}

#[test]
fn localhost_is_an_address_to_listen_on() {
    let config = load(FILE, &[("DRIFTGATE_CLUSTER_LISTEN", "localhost:7000")]).unwrap();
    assert_eq!(config.cluster.unwrap().listen.to_string(), "127.0.0.1:7000");
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let windows = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
    let (clean, windows) = (Config::parse(FILE), Config::parse(&windows));
    let (clean, windows) = (clean.unwrap(), windows.unwrap());
    assert_eq!(clean.cluster, windows.cluster);
    assert_eq!(clean.policies, windows.policies);
}

#[test]
fn text_in_another_encoding_is_refused_with_its_line() {
    let error = load(b"[node]\nname = \"caf\xe9\"\n", &[]).unwrap_err();
    assert_eq!(error.line(), Some(2));
    assert!(error.to_string().contains("UTF-8"), "{error}");
}

#[cfg(unix)]
#[test]
fn an_endless_file_is_refused_at_the_size_limit() {
    let error = Config::load("/dev/zero").unwrap_err();
    assert!(error.to_string().contains("64 MiB"), "{error}");
}

#[test]
fn paths_are_relative_to_the_file() {
    let path = load(FILE, &[]).unwrap().cluster.unwrap().secret_file;
    let path = path.unwrap();
    assert!(path.starts_with(std::env::temp_dir()), "{path:?}");
    assert!(path.ends_with("cluster.key"));
}

#[test]
fn the_environment_overrides_the_file() {
    let secret = Secret::generate();
    let environment = [
        ("DRIFTGATE_CLUSTER_SEEDS", "a:1, b:2"),
        ("DRIFTGATE_CLUSTER_DRIFT_WINDOW", "500ms"),
        ("DRIFTGATE_CLUSTER_ADVERTISE", "[fd00::1]:7946"),
        ("DRIFTGATE_CLUSTER_REGION", ""),
        ("DRIFTGATE_NODE_NAME", "0"),
        ("DRIFTGATE_NODE_MAX_KEYS", "1000"),
        ("DRIFTGATE_SECRET", secret.expose()),
        ("DRIFTGATE_CLUSTER_PORT", "udp://10.0.0.1:7946"),
        ("DRIFTGATE_CLUSTER_SERVICE_HOST", "10.0.0.1"),
    ];
    let config = load(FILE, &environment).unwrap();
    assert_eq!(config.node.name.as_deref(), Some("0"));
    assert_eq!(config.node.max_keys, 1000);
    assert!(!format!("{config:?}").contains(secret.expose()));
    let cluster = config.cluster.unwrap();
    assert_eq!(cluster.seeds, ["a:1", "b:2"]);
    assert_eq!(cluster.drift_window, Duration::from_millis(500));
    assert_eq!(cluster.secrets, [secret]);
}

#[test]
fn a_bad_variable_is_named() {
    for (name, text) in [
        ("DRIFTGATE_CLUSTER_DRIFT_WINDOW", "soon"),
        ("DRIFTGATE_CLUSTER_DRIFT_WINDOW", "1ms"),
        ("DRIFTGATE_CLUSTER_SEEDS", "[1]"),
        ("DRIFTGATE_CLUSTER_SEDS", "a:1"),
        ("DRIFTGATE_NODE_MAX_KEYS", "0"),
        ("DRIFTGATE_SECRET", "short"),
    ] {
        let error = load(FILE, &[(name, text)]).unwrap_err().to_string();
        assert!(error.starts_with(name), "{error}");
    }
}

#[test]
fn a_secret_file_may_have_comments_and_several_secrets() {
    let (old, new) = (Secret::generate(), Secret::generate());
    let text = format!(
        "\u{feff}# keys\r\n{}\r\n\r\n {} ",
        old.expose(),
        new.expose()
    );
    assert_eq!(Secret::parse_list(&text, "file").unwrap(), [old, new]);
    assert!(Secret::parse_list("\n", "file").is_err());
}

#[test]
fn the_builder_names_the_field_at_fault() {
    let error = Config::builder().max_keys(0).build().unwrap_err();
    assert!(error.to_string().starts_with("node.max_keys"), "{error}");
}
