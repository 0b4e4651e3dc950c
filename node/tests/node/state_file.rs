//! Spend that outlives every node.

use std::{fs, path::Path};

use driftgate::{Config, Error, Node, Secret};

use crate::{admitted, eventually, formed, is_degraded, member, policy};

/// Refill is too slow to matter, however old the fixture is.
fn policies() -> String {
    policy(
        "api",
        "1/2years",
        "burst = 90\nmax_wait = \"10s\"\nplans.pro = { burst = 200 }",
    )
}

async fn start_with(path: &Path) -> Result<Node, Error> {
    let mut config = Config::parse(&policies()).unwrap();
    config.node.state_file = Some(path.to_owned());
    Node::start(config).await
}

fn left(node: &Node, key: &str) -> u64 {
    node.limiter("api").unwrap().peek(key).remaining()
}

#[tokio::test]
async fn a_lone_node_keeps_its_spend_over_restarts_in_a_private_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("state");
    for expected in [90, 60, 30, 0] {
        let node = start_with(&path).await.unwrap();
        assert_eq!(left(&node, "alice"), expected);
        let spent = admitted(&node.limiter("api").unwrap(), "alice", 30).await;
        assert_eq!(spent as u64, expected.min(30));
        node.shutdown().await;
    }
    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0);
    }
}

#[tokio::test]
async fn the_file_is_written_in_the_background() {
    let directory = tempfile::tempdir().unwrap();
    let [path, copy] = ["state", "copy"].map(|name| directory.path().join(name));
    let node = start_with(&path).await.unwrap();
    assert!(
        node.limiter("api")
            .unwrap()
            .check_n("alice", 40)
            .await
            .is_allowed()
    );
    let has_key = |bytes: Vec<u8>| bytes.windows(5).any(|word| word == b"alice");
    eventually("it is saved", || fs::read(&path).is_ok_and(has_key)).await;
    fs::copy(&path, &copy).unwrap();
    assert_eq!(left(&start_with(&copy).await.unwrap(), "alice"), 50);
}

#[tokio::test]
async fn a_whole_cluster_restarts_and_counts_each_spend_once() {
    let directory = tempfile::tempdir().unwrap();
    let secret = Secret::generate();
    for (run, expected) in [90, 50, 10].into_iter().enumerate() {
        let mut nodes = Vec::new();
        for index in 0..3 {
            let mut config = member(&policies(), &secret, &nodes);
            config.node.state_file = Some(directory.path().join(index.to_string()));
            nodes.push(Node::spawn(config).await.unwrap());
        }
        formed(&nodes).await;
        assert!(nodes.iter().all(|node| left(node, "alice") == expected));
        let spent = admitted(&nodes[run].limiter("api").unwrap(), "alice", 40).await as u64;
        assert_eq!(spent, expected.min(40));
        let agree = || {
            nodes
                .iter()
                .all(|node| left(node, "alice") == expected - spent)
        };
        eventually("the views agree", agree).await;
        for node in nodes {
            node.shutdown().await;
        }
    }
}

#[tokio::test]
async fn a_damaged_file_is_reported_and_set_aside() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("state");
    let damaged = &include_bytes!("../fixtures/version-1.state")[..60];
    fs::write(&path, damaged).unwrap();
    let node = start_with(&path).await.unwrap();
    assert!(is_degraded(&node, "state_file"));
    assert_eq!(left(&node, "alice"), 90);
    node.shutdown().await;

    let files = fs::read_dir(directory.path()).unwrap();
    let kept = files.map(|file| fs::read(file.unwrap().path()).unwrap());
    assert_eq!(kept.filter(|bytes| bytes == damaged).count(), 1);
}

#[tokio::test]
async fn a_file_that_cannot_be_used_stops_the_start() {
    let directory = tempfile::tempdir().unwrap();
    let [taken, folder] = ["state", "folder"].map(|name| directory.path().join(name));
    let _owner = start_with(&taken).await.unwrap();
    fs::create_dir(&folder).unwrap();
    for path in [taken, folder, directory.path().join("missing/state")] {
        assert!(matches!(
            start_with(&path).await,
            Err(Error::StateFile { .. })
        ));
    }
}

#[tokio::test]
async fn a_file_of_format_version_1_still_loads() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("state");
    fs::write(&path, include_bytes!("../fixtures/version-1.state")).unwrap();
    let node = start_with(&path).await.unwrap();
    assert_eq!(node.status().degraded, []);
    // It was saved with 60 spent by alice, and 150 by bob under the plan. One token comes back
    // every two years.
    assert!((30..45).contains(&left(&node, "alice")));
    let pro = node.limiter("api").unwrap().plan("pro").unwrap();
    assert!((50..65).contains(&pro.peek("bob").remaining()));
}
