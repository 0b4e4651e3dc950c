//! Any state file with a right checksum loads or is refused, and the table then works.
//!
//! An input is a policy's index, the file's age in tenths of a second, and what follows its header.
#![no_main]
#![allow(dead_code, reason = "the module has more than its parser")]

#[path = "../../node/src/state/format.rs"]
mod format;

use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use driftgate_crdt::SavedKey;
use driftgate_fuzz::cluster::{Cluster, secs};
use driftgate_fuzz::{POLICIES, seed};

const HEADER: &[u8] = b"driftgate state 1\n";

fn export(node: &Cluster) -> Vec<SavedKey> {
    let shards = 0..node.table(0).shards();
    shards
        .flat_map(|shard| node.table(0).export(node.now, shard))
        .collect()
}

fn real_input(policy: u8) -> Vec<u8> {
    let mut node = Cluster::lone(POLICIES[usize::from(policy)]);
    for key in ["k", "other", "k"] {
        node.run(secs(0.1));
        node.admitted(0, key, 10);
    }
    let mut writer = format::Writer::new(Vec::new()).unwrap();
    writer.keys(&export(&node)).unwrap();
    let file = writer.finish(Duration::ZERO).unwrap();
    [&[policy, 0], &file[HEADER.len()..file.len() - 32]].concat()
}

libfuzzer_sys::fuzz_target!(init: seed((0..5).map(real_input)), |input: &[u8]| {
    assert!(format::read(input).is_err());
    let [policy, age, body @ ..] = input else {
        return;
    };
    let mut file = [HEADER, body].concat();
    file.extend(digest(&SHA256, &file).as_ref());
    let keys: Vec<_> = match format::read(&file) {
        Ok((_, keys)) => keys.flatten().collect(),
        Err(_) => return,
    };
    if keys.is_empty() {
        return;
    }
    let mut node = Cluster::lone(POLICIES[usize::from(*policy) % POLICIES.len()]);
    for key in &keys {
        node.table(0).import(node.now, key, Duration::from_millis(100) * u32::from(*age));
    }
    for _ in 0..2 {
        assert!(node.check(0, "k").remaining() < 30);
        export(&node);
        node.run(secs(2.0));
    }
});
