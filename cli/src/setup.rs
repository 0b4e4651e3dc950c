//! Everything that a daemon reads from disk, checked before any of it takes effect.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use driftgate::Config;

use crate::envoy::{self, Domains};
use crate::token::Tokens;

#[derive(clap::Args)]
#[group(id = "config_file")]
pub struct ConfigFile {
    /// The node's configuration
    #[arg(
        short,
        long,
        env = "DRIFTGATE_CONFIG",
        value_name = "FILE",
        default_value = "driftgate.toml"
    )]
    pub config: PathBuf,
}

pub struct Setup {
    /// With the policies of the Envoy files added.
    pub config: Config,
    pub domains: Domains,
    pub tokens: Tokens,
    /// The files and directories in which a change calls for a reload.
    pub sources: Vec<PathBuf>,
    /// Settings that are valid, but seldom meant or without effect.
    pub warnings: Vec<String>,
}

impl Setup {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let mut config = Config::load(path)?;
        let envoy = config.envoy.as_ref().map(envoy::load).transpose()?;
        // This also keeps a file that was emptied on its way to being written from lifting every limit.
        ensure!(
            envoy.is_some() || !config.policies.is_empty(),
            "{} limits nothing: add a [[policy]], or an [envoy] section",
            path.display()
        );
        let envoy = envoy.unwrap_or_default();
        config.policies.extend(envoy.policies);
        config
            .verify()
            .with_context(|| path.display().to_string())?;

        let mut sources = vec![path.to_owned()];
        sources.extend(envoy.sources);
        sources.extend(config.serve.operator_token_file.clone());
        sources.extend(config.serve.check_token_file.clone());
        let tokens = Tokens::load(&config.serve)?;
        let mut warnings = envoy.warnings;
        if tokens.check.is_none() {
            warnings.extend(open_listeners(&config));
        }
        Ok(Self {
            config,
            domains: envoy.domains,
            tokens,
            sources,
            warnings,
        })
    }
}

/// A warning for each listener that other machines may reach.
fn open_listeners(config: &Config) -> impl Iterator<Item = String> {
    let envoy = config.envoy.as_ref().map(|envoy| envoy.listen);
    let addresses = config.http_address().into_iter().chain(envoy);
    addresses
        .filter(|address| !address.ip().is_loopback())
        .map(|address| {
            format!(
                "anyone who can reach {address} can spend or refund any key's quota: \
                 set `check_token_file` under [serve]"
            )
        })
}
