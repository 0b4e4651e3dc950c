//! The files under `deploy` that are not a gateway's, as far as they can be run on one machine.

use std::fs;
use std::process::Command;

use driftgate_tests::binary;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

#[test]
fn the_example_configurations_are_valid() {
    let secret = succeed(&mut driftgate(&["keygen"]));
    for (file, limit) in [
        ("driftgate.toml", "token-bucket"),
        ("envoy/driftgate.toml", "fixed-window"),
    ] {
        let mut check = driftgate(&["check-config"]);
        check
            .arg(in_repository("deploy").join(file))
            .env("DRIFTGATE_SECRET", &secret);
        let report = succeed(&mut check);
        assert!(
            report.contains(limit) && !report.contains("warning"),
            "{report}"
        );
    }
}

#[test]
fn the_kubernetes_configuration_is_valid_in_the_pods_environment() {
    let manifests: Vec<Value> =
        serde_saphyr::from_multiple(&deployed("kubernetes/driftgate.yaml")).unwrap();
    let of_kind = |kind: &str| {
        manifests
            .iter()
            .find(|manifest| manifest["kind"] == kind)
            .unwrap()
    };
    let directory = TempDir::new().unwrap();
    let relocate = |text: &str| text.replace("/etc/driftgate", directory.path().to_str().unwrap());
    let pod = &of_kind("StatefulSet")["spec"]["template"]["spec"];
    let container = &pod["containers"][0];

    let mount = |index: usize| {
        relocate(
            container["volumeMounts"][index]["mountPath"]
                .as_str()
                .unwrap(),
        )
    };
    let config = of_kind("ConfigMap")["data"]["driftgate.toml"]
        .as_str()
        .unwrap();
    (0..2).for_each(|index| fs::create_dir(mount(index)).unwrap());
    fs::write(mount(0) + "/driftgate.toml", relocate(config)).unwrap();
    for secret in ["/cluster.key", "/operator.token", "/check.token"] {
        fs::write(mount(1) + secret, succeed(&mut driftgate(&["keygen"]))).unwrap();
    }

    let mut check = driftgate(&["check-config"]);
    for variable in container["env"].as_array().unwrap() {
        let value = variable["value"]
            .as_str()
            .unwrap_or("driftgate-0")
            .replace("$(POD_IP)", "127.0.0.1");
        check.env(variable["name"].as_str().unwrap(), relocate(&value));
    }
    assert!(!succeed(&mut check).contains("warning"));

    let peers = of_kind("Service");
    assert!(config.contains(&format!(
        "\"{}:7946\"",
        peers["metadata"]["name"].as_str().unwrap()
    )));
    assert_eq!(
        peers["spec"]["selector"],
        of_kind("StatefulSet")["spec"]["selector"]["matchLabels"]
    );
}

#[test]
#[ignore = "needs systemd-analyze"]
fn systemd_accepts_the_unit() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("driftgate.service");
    let unit = deployed("systemd/driftgate.service");
    fs::write(
        &path,
        unit.replace("/usr/local/bin/driftgate", binary().to_str().unwrap()),
    )
    .unwrap();
    let verified = run(Command::new("systemd-analyze").arg("verify").arg(path));
    assert!(
        verified.code == 0 && !verified.stderr.contains("driftgate.service"),
        "{verified:?}"
    );
}

#[test]
#[ignore = "needs luacheck and lua-language-server"]
fn the_haproxy_action_passes_its_linter_and_type_checker() {
    let (source, scratch) = (
        in_repository("deploy/haproxy").canonicalize().unwrap(),
        TempDir::new().unwrap(),
    );
    succeed(
        Command::new("luacheck")
            .args(["--std", "lua53", "--read-globals", "core", "--"])
            .arg(&source),
    );
    let mut types = Command::new("lua-language-server");
    types
        .arg("--check")
        .arg(source)
        .arg("--logpath")
        .arg(scratch.path());
    succeed(types.arg("--metapath").arg(scratch.path()));
}
