//! A node's configuration, from a file and the environment or from code.

mod cluster;
mod env;
mod error;
mod secret;
mod serve;
mod source;
#[cfg(test)]
mod tests;
pub(crate) mod values;

use std::path::{Path, PathBuf};

use driftgate_crdt::{MAX_NAME_LEN, Policies, PolicySpec, Settings};
use serde::Deserialize;

pub(crate) use cluster::DEFAULT_CERT_NAME;
pub use cluster::{Certificates, ClusterConfig};
use env::Variable;
pub use error::ConfigError;
pub(crate) use error::Invalid;
pub use secret::Secret;
pub(crate) use secret::{SECRET_VARIABLE, derive_key};
pub use serve::{EnvoyConfig, ServeConfig};
use source::Source;
pub(crate) use source::read_text;

/// Everything that a node is started with.
///
/// ```
/// let config = driftgate::Config::parse(
///     r#"
///     [[policy]]
///     name = "api"
///     limit = "600/min"
///     "#,
/// )?;
/// assert!(config.cluster.is_none());
/// # Ok::<(), driftgate::ConfigError>(())
/// ```
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// The `[node]` table.
    pub node: NodeConfig,
    /// The `[cluster]` table. Without it the node is an exact local limiter and opens no socket.
    pub cluster: Option<ClusterConfig>,
    /// The `[serve]` table.
    pub serve: ServeConfig,
    /// The `[envoy]` table. Without it the daemon serves no gRPC.
    pub envoy: Option<EnvoyConfig>,
    /// The `[[policy]]` tables.
    #[serde(rename = "policy")]
    pub policies: Vec<PolicySpec>,
    /// The `[http]` table.
    #[cfg(feature = "layer")]
    pub http: crate::http::HttpConfig,
    /// The `[[rule]]` tables.
    #[cfg(feature = "layer")]
    #[serde(rename = "rule")]
    pub rules: Vec<crate::http::Rule>,
}

/// The settings that apply with or without a cluster.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct NodeConfig {
    /// Unique in the cluster, and the same after a restart. The default is the advertised address.
    pub name: Option<String>,
    /// The most keys that the node tracks.
    pub max_keys: usize,
    /// The most checks that wait for a loan at once. More are refused without waiting.
    pub max_waiters: usize,
    /// Where spend is saved, so that long quotas outlive a restart of every node.
    pub state_file: Option<PathBuf>,
}

impl Default for NodeConfig {
    fn default() -> Self {
        let settings = Settings::default();
        Self {
            name: None,
            max_keys: settings.max_keys,
            max_waiters: settings.max_waiters,
            state_file: None,
        }
    }
}

impl Config {
    /// Reads a TOML file, with `DRIFTGATE_*` environment variables laid over it. Relative paths
    /// are relative to the file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let environment: Vec<_> = std::env::vars_os()
            .filter_map(|(name, text)| Some((name.into_string().ok()?, text.into_string().ok()?)))
            .collect();
        Self::load_in(path.as_ref(), &environment)
    }

    fn load_in(path: &Path, environment: &[(String, String)]) -> Result<Self, ConfigError> {
        let recognise = |(name, text): &(String, String)| Variable::recognise(name, text);
        let variables: Vec<_> = environment.iter().filter_map(recognise).collect();
        let source = Source {
            text: &read_text(path)?,
            variables: &variables,
        };
        let mut config = source
            .config()
            .map_err(|error| error.within(path.display()))?;

        // Absolute, so that the paths outlive a change of the working directory.
        let path = std::path::absolute(path).map_err(ConfigError::new)?;
        config.anchor(path.parent().unwrap_or(&path));

        let secret = environment
            .iter()
            .find(|(name, text)| name == SECRET_VARIABLE && !text.is_empty());
        if let (Some(cluster), Some((name, text))) = (&mut config.cluster, secret) {
            cluster.secrets = Secret::parse_list(text, name)?;
        }
        Ok(config)
    }

    /// Reads TOML text as it stands. Relative paths are relative to the working directory.
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        let variables = &[];
        Source { text, variables }.config()
    }

    /// Starts a configuration in code.
    ///
    /// ```
    /// use driftgate::{Config, PolicySpec};
    ///
    /// let config = Config::builder()
    ///     .policy(PolicySpec::new("login", "5/min".parse()?))
    ///     .build()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn builder() -> ConfigBuilder {
        ConfigBuilder::default()
    }

    /// Checks all that starting a node would, short of opening sockets: this also reads the
    /// cluster's secret or certificates.
    pub fn verify(&self) -> Result<(), ConfigError> {
        self.validate()?;
        #[cfg(feature = "layer")]
        self.http.stamp_secrets()?;
        if let Some(cluster) = &self.cluster {
            crate::net::Tls::load(cluster)?;
        }
        Ok(())
    }

    /// Checks the values against each other, and compiles the policies.
    pub(crate) fn validate(&self) -> Result<Policies, Invalid> {
        if let Some(name) = &self.node.name {
            check_label("node", "name", name)?;
        }
        if let Some(cluster) = &self.cluster {
            cluster.validate()?;
        }
        self.serve.validate()?;
        self.envoy.iter().try_for_each(EnvoyConfig::validate)?;
        self.settings().validate().map_err(|error| {
            let section = match error.field {
                "max_keys" | "max_waiters" => "node",
                _ => "cluster",
            };
            Invalid::at(section, None, error.field, &error)
        })?;
        let policies = Policies::new(self.policies.clone()).map_err(|error| {
            Invalid::at("policy", Some(error.index), error.field, &error).entry(error.entry)
        })?;
        #[cfg(feature = "layer")]
        self.validate_http(&policies)?;
        Ok(policies)
    }

    /// Makes every relative path relative to `directory`.
    fn anchor(&mut self, directory: &Path) {
        let anchor = |path: &mut PathBuf| *path = directory.join(&*path);
        self.serve.paths().for_each(anchor);
        if let Some(envoy) = &mut self.envoy {
            envoy.files.iter_mut().for_each(anchor);
        }
        self.node.state_file.iter_mut().for_each(anchor);
        #[cfg(feature = "layer")]
        self.http.stamp_secret_file.iter_mut().for_each(anchor);
        if let Some(cluster) = &mut self.cluster {
            cluster.paths().for_each(anchor);
        }
    }

    pub(crate) fn settings(&self) -> Settings {
        let cluster = self.cluster.clone().unwrap_or_default();
        Settings {
            drift_window: cluster.drift_window,
            on_partition: cluster.on_partition,
            failover_after: cluster.failover_after,
            forget_after: cluster.forget_after,
            expected_nodes: cluster.expected_nodes,
            max_keys: self.node.max_keys,
            max_waiters: self.node.max_waiters,
        }
    }
}

/// Names and regions go to every peer, and into logs and metrics there.
fn check_label(section: &'static str, key: &str, label: &str) -> Result<(), Invalid> {
    if (1..=MAX_NAME_LEN).contains(&label.len()) && !label.contains(char::is_control) {
        return Ok(());
    }
    let message = format!("`{key}` must be 1 to {MAX_NAME_LEN} bytes of printable text");
    Err(Invalid::at(section, None, key, message))
}

/// Builds a [`Config`] in code.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConfigBuilder {
    pub(crate) config: Config,
}

impl ConfigBuilder {
    /// Adds a policy.
    pub fn policy(mut self, policy: PolicySpec) -> Self {
        self.config.policies.push(policy);
        self
    }

    /// Makes the node a member of a cluster.
    pub fn cluster(mut self, cluster: ClusterConfig) -> Self {
        self.config.cluster = Some(cluster);
        self
    }

    /// Sets [`NodeConfig::name`].
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.config.node.name = Some(name.into());
        self
    }

    /// Sets [`NodeConfig::max_keys`].
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.config.node.max_keys = max_keys;
        self
    }

    /// Sets [`NodeConfig::max_waiters`].
    pub fn max_waiters(mut self, max_waiters: usize) -> Self {
        self.config.node.max_waiters = max_waiters;
        self
    }

    /// Sets [`NodeConfig::state_file`].
    pub fn state_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.config.node.state_file = Some(path.into());
        self
    }

    /// Checks the configuration and returns it.
    pub fn build(self) -> Result<Config, ConfigError> {
        self.config.validate()?;
        Ok(self.config)
    }
}
