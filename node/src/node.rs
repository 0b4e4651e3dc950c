//! A running node, and the calls that steer it.

use std::{fmt, net::SocketAddr, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use driftgate_crdt::{Policies, Policy, PolicyId};
use parking_lot::{Mutex, RwLock};

use crate::{
    Config, ConfigError, Error, Limiter,
    core::Core,
    driver::{self, Parts, Running},
    in_force::{Current, InForce},
};

/// One member of a cluster, or a limiter on its own. It is cheap to clone.
///
/// A node does its background work on a thread of its own, so a busy application cannot stall
/// its peers. It leaves the cluster on [`shutdown`](Self::shutdown), or in the background once
/// every clone of it and every [`Limiter`] is dropped.
#[derive(Clone)]
pub struct Node(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub(crate) running: Running,
    pub(crate) config: ArcSwap<Config>,
    pub(crate) policies: RwLock<InForce>,
    /// Held for the length of a reload.
    pub(crate) reloading: Mutex<()>,
}

impl Node {
    /// Starts a node, and waits until it [is ready](Self::is_ready), so that its first checks are
    /// not refused for want of a share.
    ///
    /// A lone node is ready at once. A member takes a little over one drift window, or about four
    /// if some of its seeds do not answer. After ten the node is returned, ready or not.
    pub async fn start(config: Config) -> Result<Self, Error> {
        let patience = config.settings().drift_window.max(Duration::from_secs(1)) * 10;
        let node = Self::spawn(config).await?;
        if !node.is_ready() {
            // The caller's runtime may have no timers.
            let timer = async move { tokio::time::sleep(patience).await };
            tokio::select! {
                () = node.ready() => {}
                _ = node.parts().runtime.spawn(timer) => {}
            }
        }
        Ok(node)
    }

    /// Starts a node without waiting for it to join, for a program that has a readiness check of
    /// its own or starts several nodes. Until it is [`ready`](Self::ready) it has only the tokens
    /// that it can borrow.
    pub async fn spawn(config: Config) -> Result<Self, Error> {
        let policies = config.validate().map_err(ConfigError::from)?;
        #[cfg(feature = "layer")]
        config.http.stamp_secrets()?;
        let config = Arc::new(config);
        let running = driver::spawn(config.clone(), policies.clone()).await?;
        let mut in_force = InForce::default();
        in_force.set(policies.clone(), &policies);
        let node = Self(Arc::new(Inner {
            running,
            config: ArcSwap::new(config),
            policies: RwLock::new(in_force),
            reloading: Mutex::default(),
        }));
        node.keep_releasing_policies();
        Ok(node)
    }

    /// The limiter of the policy called `name`.
    pub fn limiter(&self, name: &str) -> Result<Limiter, Error> {
        let current = self.0.policies.read().get(name);
        let limiter = current.and_then(|current| self.limiter_with(current));
        limiter.ok_or_else(|| Error::UnknownPolicy { name: name.into() })
    }

    /// A limiter for code that makes new ones after each reload. It neither follows reloads nor
    /// keeps a removed policy in force.
    #[cfg_attr(not(feature = "layer"), allow(dead_code))]
    pub(crate) fn limiter_until_reload(&self, policy: &Policy) -> Option<Limiter> {
        self.limiter_with(Current::new(policy.spec()))
    }

    fn limiter_with(&self, current: Arc<Current>) -> Option<Limiter> {
        let table = self.core().table.clone();
        Some(Limiter {
            id: table.policy_id(&current.name, None)?,
            table,
            current,
            node: self.clone(),
        })
    }

    /// Whether the node has joined its cluster or given up waiting for it, and has not begun to
    /// shut down.
    pub fn is_ready(&self) -> bool {
        *self.core().ready.borrow()
    }

    /// Waits until the node [is ready](Self::is_ready), or has stopped.
    pub async fn ready(&self) {
        let mut ready = self.core().ready.subscribe();
        tokio::select! {
            _ = ready.wait_for(|ready| *ready) => {}
            () = self.0.running.stopped() => {}
        }
    }

    /// Leaves the cluster cleanly, so that this node's share is dealt again at once, and writes
    /// the state file. Afterwards checks are still answered, but never wait.
    pub async fn shutdown(&self) {
        self.0.running.stop();
        self.0.running.stopped().await;
    }

    /// The configuration in force.
    pub fn config(&self) -> Arc<Config> {
        self.0.config.load_full()
    }

    /// The node's name among its peers.
    pub fn name(&self) -> &str {
        &self.parts().name
    }

    /// Where peers reach this node, if it is in a cluster.
    pub fn cluster_addr(&self) -> Option<SocketAddr> {
        self.parts().address
    }

    /// Gives `key` its whole quota back under `policy` and its plans, on every node.
    pub fn reset_key(&self, policy: &str, key: &str) -> Result<(), Error> {
        for (_, id) in self.plans_of(policy)? {
            self.core()
                .drive(|engine, now| engine.reset_key(now, id, key));
        }
        tracing::info!(policy, "an operator reset a key");
        Ok(())
    }

    /// Drops a member that is gone for good, so that its share is dealt to the others.
    pub fn forget_member(&self, name: &str) -> Result<(), Error> {
        match self
            .core()
            .drive(|engine, now| engine.forget_member(now, name))
        {
            true => Ok(()),
            false => Err(Error::NotSilent { name: name.into() }),
        }
    }

    /// The policy itself, then each of its plans.
    pub(crate) fn plans_of(&self, policy: &str) -> Result<Vec<(Option<String>, PolicyId)>, Error> {
        let limiter = self.limiter(policy)?;
        let mut all = vec![(None, limiter.id)];
        for plan in limiter.spec().plans.keys() {
            all.push((Some(plan.clone()), limiter.plan(plan)?.id));
        }
        Ok(all)
    }

    #[inline]
    pub(crate) fn parts(&self) -> &Parts {
        &self.0.running.parts
    }

    #[inline]
    pub(crate) fn core(&self) -> &Core {
        &self.parts().core
    }

    /// The policies of the configuration in force.
    pub(crate) fn policies(&self) -> Policies {
        self.0.policies.read().configured.clone()
    }

    /// Changes after the configuration or the cluster's secrets have.
    #[inline]
    #[cfg_attr(not(feature = "layer"), allow(dead_code))]
    pub(crate) fn config_version(&self) -> u64 {
        self.core().version()
    }

    /// One key for `purpose` from each cluster secret: sign with the first, and accept any.
    /// There are none on a lone node, or with the operator's certificates.
    #[cfg_attr(not(feature = "layer"), allow(dead_code))]
    pub(crate) fn derive_keys(&self, purpose: &str) -> Vec<[u8; 32]> {
        let net = self.parts().net.upgrade();
        net.map_or_else(Vec::new, |net| net.derive_keys(purpose))
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(&self.name()).finish()
    }
}
