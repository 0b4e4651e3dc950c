//! Changing a running node's configuration.

use std::{fmt::Display, path::Path, sync::Arc, time::Duration};

use driftgate_crdt::{Policies, PolicySpec};
use tracing::{info, warn};

use crate::{Config, ConfigError, Error, Node, net::Tls};

const RELEASE_INTERVAL: Duration = Duration::from_secs(2);

/// What a [`Node::reload`] could not change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reloaded {
    /// The settings, such as `cluster.listen`, that keep their old value until a restart.
    pub needs_restart: Vec<&'static str>,
}

impl Node {
    /// Puts new policies, rules, seeds and credentials in force. What keys have spent is kept.
    ///
    /// On an error nothing changes. This reads the credential files and compiles the policies, so
    /// for a very large configuration call it from a thread that may block.
    pub fn reload(&self, config: Config) -> Result<Reloaded, Error> {
        self.count_reload(self.apply(config))
    }

    /// [`Config::load`] and [`reload`](Self::reload) in one, so that a file that cannot even be
    /// read is also reported by [`status`](Self::status) and the metrics.
    pub fn reload_from(&self, path: impl AsRef<Path>) -> Result<Reloaded, Error> {
        self.count_reload(Config::load(path).and_then(|config| self.apply(config)))
    }

    /// Reports, in the log, the status and the metrics, that a new configuration could not be put
    /// together. The `reload` calls do this themselves for their own errors.
    pub fn reload_failed(&self, error: &dyn Display) {
        warn!(%error, "the old configuration stays in force");
        self.core().meters.reloaded(Some(error.to_string()));
    }

    fn count_reload(&self, outcome: Result<Reloaded, ConfigError>) -> Result<Reloaded, Error> {
        let reloaded = outcome.inspect_err(|error| self.reload_failed(error))?;
        self.core().meters.reloaded(None);
        match reloaded.needs_restart.join(", ").as_str() {
            "" => info!("reloaded"),
            settings => warn!(
                settings,
                "reloaded, apart from settings that need a restart"
            ),
        }
        Ok(reloaded)
    }

    fn apply(&self, mut config: Config) -> Result<Reloaded, ConfigError> {
        let _one_at_a_time = self.0.reloading.lock();
        let policies = config.validate()?;
        #[cfg(feature = "layer")]
        config.http.stamp_secrets()?;
        let needs_restart = keep_fixed_settings(&self.config(), &mut config);
        let tls = config.cluster.as_ref().map(Tls::load).transpose()?;

        self.enforce(policies)?;
        let net = self.parts().net.upgrade();
        if let (Some(net), Some(cluster), Some(tls)) = (net, &config.cluster, tls) {
            net.reconfigure(cluster, tls);
        }
        self.0.config.store(Arc::new(config));
        self.core().bump_version();
        Ok(Reloaded { needs_restart })
    }

    fn enforce(&self, configured: Policies) -> Result<(), ConfigError> {
        let held_over = self.0.policies.read().held_over(&configured);
        let enforced = if held_over.is_empty() {
            configured.clone()
        } else {
            let specs = configured
                .iter()
                .map(|policy| PolicySpec::clone(policy.spec()));
            Policies::new(specs.chain(held_over).collect()).map_err(ConfigError::new)?
        };
        let set = self
            .core()
            .drive(|engine, now| engine.set_policies(now, enforced.clone()));
        set.map_err(ConfigError::new)?;
        self.0.policies.write().set(configured, &enforced);
        Ok(())
    }

    /// Drops each removed policy once its last limiter is gone.
    pub(crate) fn keep_releasing_policies(&self) {
        let node = Arc::downgrade(&self.0);
        self.parts().runtime.spawn(async move {
            let mut reported = Vec::new();
            loop {
                tokio::time::sleep(RELEASE_INTERVAL).await;
                let Some(node) = node.upgrade().map(Node) else {
                    return;
                };
                let (held, abandoned) = node.0.policies.read().removed();
                for policy in held.iter().filter(|name| !reported.contains(*name)) {
                    warn!(
                        policy,
                        "a removed policy stays in force until its limiters are dropped"
                    );
                }
                reported = held;
                if abandoned {
                    let release = move || {
                        let _one_at_a_time = node.0.reloading.lock();
                        node.enforce(node.policies())
                    };
                    // These policies are fewer than those in force, so they cannot be refused.
                    let _ = tokio::task::spawn_blocking(release).await;
                }
            }
        });
    }
}

/// Gives `new` the old value of each setting that is fixed at the start, and lists those that
/// differed.
fn keep_fixed_settings(old: &Config, new: &mut Config) -> Vec<&'static str> {
    let mut differed = Vec::new();
    macro_rules! keep {
        ($section:literal, $old:expr, $new:expr, $($key:ident),+) => {$(
            if $old.$key != $new.$key {
                $new.$key.clone_from(&$old.$key);
                differed.push(concat!($section, stringify!($key)));
            }
        )+};
    }
    keep!(
        "node.",
        old.node,
        new.node,
        name,
        max_keys,
        max_waiters,
        state_file
    );
    if let (Some(old), Some(new)) = (&old.cluster, &mut new.cluster) {
        keep!(
            "cluster.",
            old,
            new,
            listen,
            advertise,
            region,
            expected_nodes
        );
        keep!(
            "cluster.",
            old,
            new,
            drift_window,
            on_partition,
            failover_after,
            forget_after
        );
    } else {
        keep!("", old, new, cluster);
    }
    differed
}
