//! Only nodes that have the secret are members.

use std::fs;

use driftgate::Secret;
use driftgate_tests::{Cluster, Signal, wait_until};

const POLICY: &str = "[[policy]]\nname = \"api\"\nlimit = \"100/day\"\nmax_wait = \"5s\"";

#[test]
fn a_cluster_without_a_secret_refuses_to_start() {
    let mut cluster = Cluster::builder(1, POLICY).prepare();
    let node = &mut cluster.nodes[0];
    let text = fs::read_to_string(node.config_path()).unwrap();
    fs::write(node.config_path(), text.replace("secret_file", "# ")).unwrap();
    node.spawn();
    assert_eq!(node.wait_for_exit().code(), Some(2));
    assert!(node.log().contains("driftgate keygen"), "{}", node.log());
}

#[test]
fn a_node_with_the_wrong_secret_cannot_join_and_says_why() {
    let mut cluster = Cluster::builder(3, POLICY).prepare();
    let wrong = Secret::generate();
    cluster.nodes[2].set_env("DRIFTGATE_SECRET", wrong.expose());
    cluster.nodes.iter_mut().for_each(|node| node.spawn());
    for (node, members) in cluster.nodes.iter_mut().zip([2, 2, 1]) {
        node.wait_until_ready();
        wait_until("the log and the status name the cause", || {
            let cause = "do not have the same cluster secret";
            node.log().contains(cause) && node.status().to_string().contains(cause)
        });
        wait_until("it has met the others", || node.members() == members);
        assert!(!node.log().contains(wrong.expose()));
    }
}

#[test]
fn the_secret_is_rotated_without_losing_a_member_and_the_old_one_is_then_refused() {
    let mut cluster = Cluster::builder(3, POLICY).prepare();
    let (old, new) = (Secret::generate(), Secret::generate());
    let (old, new) = (old.expose(), new.expose());
    let files = [0, 1, 2].map(|index| cluster.directory().join(format!("{index}.key")));
    for (node, file) in cluster.nodes.iter_mut().zip(&files) {
        fs::write(file, old).unwrap();
        node.set_env("DRIFTGATE_CLUSTER_SECRET_FILE", file.display());
    }
    cluster.start_all();

    let steps = [[old, new].join("\n"), [new, old].join("\n"), new.to_owned()];
    for (step, secrets) in steps.iter().enumerate() {
        for (index, (node, file)) in cluster.nodes.iter().zip(&files).enumerate() {
            fs::write(file.with_extension("draft"), secrets).unwrap();
            fs::rename(file.with_extension("draft"), file).unwrap();
            // The last node is left to notice by itself.
            if index < 2 {
                node.signal(Signal::HUP);
            }
            wait_until("the node has the new secrets", || {
                node.log().matches("credentials changed").count() > step
            });
            // A whole burst on one node takes loans from both of the others.
            assert_eq!(node.admitted("api", &format!("{step}-{index}"), 100), 100);
        }
    }
    for node in &cluster.nodes {
        assert_eq!(node.members(), 3);
        assert!(!node.log().contains("cannot join"), "{}", node.log());
    }

    let late = &mut cluster.nodes[2];
    late.terminate();
    fs::write(&files[2], old).unwrap();
    late.start();
    wait_until("it is refused", || late.log().contains("cannot join"));
    assert_eq!(late.members(), 1);
}
