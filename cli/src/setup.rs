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
        Ok(Self {
            config,
            domains: envoy.domains,
            tokens,
            sources,
        })
    }
}
