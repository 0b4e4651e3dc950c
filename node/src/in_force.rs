//! Which policies a node enforces: those of its configuration, and any that a reload has removed
//! while the application still holds a [`Limiter`](crate::Limiter) for them.
//!
//! Without its policy such a limiter could only refuse everything or limit nothing, so the policy
//! stays, for those limiters alone, until the last of them is dropped.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use driftgate_crdt::{Algorithm, Policies, PolicySpec};

/// What every limiter of one policy shares, and a reload updates.
pub(crate) struct Current {
    pub(crate) name: String,
    pub(crate) spec: ArcSwap<PolicySpec>,
    // Apart from `spec`, so that the request path needs only a plain load.
    pub(crate) shadow: AtomicBool,
    pub(crate) leaky: AtomicBool,
}

impl Current {
    pub(crate) fn new(spec: &Arc<PolicySpec>) -> Arc<Self> {
        let current = Self {
            name: spec.name.clone(),
            spec: ArcSwap::new(spec.clone()),
            shadow: AtomicBool::default(),
            leaky: AtomicBool::default(),
        };
        current.set(spec);
        Arc::new(current)
    }

    fn set(&self, spec: &Arc<PolicySpec>) {
        let leaky = spec.algorithm == Algorithm::LeakyBucket;
        self.spec.store(spec.clone());
        self.shadow.store(spec.shadow, Relaxed);
        self.leaky.store(leaky, Relaxed);
    }
}

#[derive(Default)]
pub(crate) struct InForce {
    /// The policies of the configuration.
    pub(crate) configured: Policies,
    current: HashMap<String, Arc<Current>>,
}

impl InForce {
    /// `None` for a policy that the configuration does not have.
    pub(crate) fn get(&self, name: &str) -> Option<Arc<Current>> {
        self.configured.get(name, None)?;
        self.current.get(name).cloned()
    }

    /// The policies that `configured` lacks and that limiters still use.
    pub(crate) fn held_over(&self, configured: &Policies) -> Vec<PolicySpec> {
        let held = self.current.values().filter(|current| {
            Arc::strong_count(current) > 1 && configured.get(&current.name, None).is_none()
        });
        held.map(|current| PolicySpec::clone(&current.spec.load()))
            .collect()
    }

    /// The names of the policies that are held over, and whether any has lost its last limiter.
    pub(crate) fn removed(&self) -> (Vec<String>, bool) {
        let all = self.current.values();
        let removed = all.filter(|current| self.configured.get(&current.name, None).is_none());
        let (held, abandoned): (Vec<_>, Vec<_>) =
            removed.partition(|one| Arc::strong_count(one) > 1);
        let names = held.iter().map(|current| current.name.clone());
        (names.collect(), !abandoned.is_empty())
    }

    /// `enforced` is `configured` and the policies that are held over.
    pub(crate) fn set(&mut self, configured: Policies, enforced: &Policies) {
        self.current
            .retain(|name, _| enforced.get(name, None).is_some());
        for policy in configured.iter() {
            self.current
                .entry(policy.name().to_owned())
                .and_modify(|current| current.set(policy.spec()))
                .or_insert_with(|| Current::new(policy.spec()));
        }
        self.configured = configured;
    }
}
