//! A frame arrives in a live cluster, which must then go on serving.
//!
//! An input is a policy's index, the act of the play before which the frame arrives, and the frame.
#![no_main]

use driftgate_crdt::Engine;
use driftgate_fuzz::cluster::{Cluster, secs};
use driftgate_fuzz::{POLICIES, seed};

const NODES: usize = 3;

/// Between them, these send every kind of message.
const PLAY: [fn(&mut Cluster); 6] = [
    |cluster| spend(cluster, 0, 20),
    |cluster| spend(cluster, 1, 12),
    |cluster| {
        cluster.run(secs(0.6));
        spend(cluster, 2, 4);
    },
    |cluster| {
        let (now, policy) = (cluster.now, cluster.id(1, "p"));
        cluster.engine(1).reset_key(now, policy, "k");
        cluster.run(secs(0.3));
        spend(cluster, 1, 3);
    },
    // A frame before the next act meets a node that is waiting for its first page.
    |cluster| {
        cluster.start(2);
        cluster.run(secs(0.005));
    },
    |cluster| {
        cluster.run(secs(1.5));
        spend(cluster, 2, 2);
    },
];

fn spend(cluster: &mut Cluster, node: usize, requests: usize) {
    cluster.admitted(node, "k", requests);
    cluster.run(secs(0.05));
}

fn real_inputs() -> Vec<Vec<u8>> {
    let mut inputs = Vec::new();
    for (index, policy) in POLICIES.iter().enumerate() {
        let mut cluster = Cluster::of(NODES, policy);
        for (number, act) in PLAY.iter().enumerate() {
            let sent = cluster.frames.len();
            act(&mut cluster);
            let input = |frame: &Vec<u8>| [&[index as u8, number as u8], &frame[..]].concat();
            inputs.extend(cluster.frames[sent..].iter().map(input));
        }
    }
    inputs
}

thread_local! {
    /// A lone node only decodes, which spares most inputs the cost of a cluster.
    static LONE: std::cell::RefCell<Cluster> = Cluster::lone(POLICIES[0]).into();
}

libfuzzer_sys::fuzz_target!(init: seed(real_inputs()), |input: &[u8]| {
    let [policy, act, frame @ ..] = input else {
        return;
    };
    if LONE.with_borrow_mut(|lone| lone.engine(0).handle_frame(Default::default(), frame).is_err()) {
        return;
    }
    let mut cluster = Cluster::of(NODES, POLICIES[usize::from(*policy) % POLICIES.len()]);
    let (before, after) = PLAY.split_at(usize::from(*act) % PLAY.len());
    before.iter().for_each(|act| act(&mut cluster));
    for engine in cluster.nodes.iter_mut().flatten() {
        // A parcel inside the frame may still be malformed.
        let _ = Engine::handle_frame(engine, cluster.now, frame);
    }
    after.iter().take(2).for_each(|act| act(&mut cluster));
    for engine in cluster.nodes.iter().flatten() {
        engine.status(cluster.now);
    }
});
