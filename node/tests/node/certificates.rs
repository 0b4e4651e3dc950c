//! Mutual TLS with the operator's own certificates.

use std::{fs, path::Path};

use driftgate::{Certificates, Config, Node, Secret};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::{admitted, eventually, formed, is_degraded, member, policy};

type Authority = CertifiedIssuer<'static, KeyPair>;

fn authority(name: &str) -> Authority {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// Writes a node's files into `directory`.
fn issue(directory: &Path, name: &str, by: &Authority, trusting: &[&Authority]) -> Certificates {
    let key = KeyPair::generate().unwrap();
    let params = CertificateParams::new([name.to_owned()]).unwrap();
    let write = |file: &str, pem: String| {
        fs::create_dir_all(directory).unwrap();
        fs::write(directory.join(file), pem).unwrap();
        directory.join(file)
    };
    Certificates {
        ca_file: write("ca.pem", trusting.iter().map(|ca| ca.pem()).collect()),
        cert_file: write("cert.pem", params.signed_by(&key, by).unwrap().pem()),
        key_file: write("key.pem", key.serialize_pem()),
        name: name.to_owned(),
    }
}

fn config(certificates: Certificates, peers: &[Node]) -> Config {
    let toml = policy("api", "90/day", "max_wait = \"10s\"");
    let mut config = member(&toml, &Secret::generate(), peers);
    config.cluster.as_mut().unwrap().certificates = Some(certificates);
    config
}

#[tokio::test]
async fn the_authority_is_replaced_while_the_cluster_serves_and_strangers_stay_out() {
    let directory = tempfile::tempdir().unwrap();
    let at = |name: usize| directory.path().join(name.to_string());
    let (old, new) = (authority("old"), authority("new"));
    let mut nodes = Vec::new();
    for index in 0..2 {
        let files = issue(&at(index), "limits.test", &old, &[&old]);
        nodes.push(Node::spawn(config(files, &nodes)).await.unwrap());
    }
    formed(&nodes).await;

    let steps: [(_, &[_]); 3] = [
        (&old, &[&old, &new]),
        (&new, &[&old, &new]),
        (&new, &[&new]),
    ];
    for (step, (by, trusting)) in steps.into_iter().enumerate() {
        for (index, node) in nodes.iter().enumerate() {
            issue(&at(index), "limits.test", by, trusting);
            node.reload(Config::clone(&node.config())).unwrap();
            let (api, key) = (node.limiter("api").unwrap(), format!("{step}-{index}"));
            assert_eq!(admitted(&api, &key, 90).await, 90);
        }
    }

    let retired = issue(&at(2), "limits.test", &old, &[&old, &new]);
    let other_service = issue(&at(3), "billing.test", &new, &[&new]);
    for files in [retired, other_service] {
        let stranger = Node::spawn(config(files, &nodes)).await.unwrap();
        eventually("it is refused", || is_degraded(&stranger, "peer_refused")).await;
        assert_eq!(stranger.status().members.len(), 1);
    }
    formed(&nodes).await;
}

#[test]
fn a_certificate_that_peers_would_refuse_is_an_error_at_the_start() {
    let directory = tempfile::tempdir().unwrap();
    let (ours, theirs) = (authority("ours"), authority("theirs"));
    let error = |files| config(files, &[]).verify().unwrap_err().to_string();

    let foreign = issue(directory.path(), "driftgate", &theirs, &[&ours]);
    assert!(error(foreign).contains("UnknownIssuer"));

    let good = issue(directory.path(), "driftgate", &ours, &[&ours]);
    config(good.clone(), &[]).verify().unwrap();
    let name = "another.test".to_owned();
    assert!(
        error(Certificates {
            name,
            ..good.clone()
        })
        .contains("another.test")
    );
    let key_file = good.ca_file.clone();
    let no_key = error(Certificates { key_file, ..good });
    assert!(
        no_key.contains("ca.pem: expected a private key"),
        "{no_key}"
    );
}
