//! Reloads on SIGHUP, and when a file changes.
//!
//! Files are polled through their paths: that sees an edit, a rename and a swapped symlink alike,
//! on any file system.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use driftgate::Config;
use tokio::signal::unix::Signal;
use tokio::task::block_in_place;
use tracing::warn;

use super::Daemon;
use crate::setup::Setup;

const POLL: Duration = Duration::from_millis(400);
/// A rejected file may name another that does not exist yet, and so is not watched.
const RETRY_EVERY_POLLS: u32 = 10;

/// What changes when a file is written or replaced. `None` is a missing file.
type Version = Option<(u64, u64, SystemTime)>;

fn version(path: &Path) -> Version {
    let file = path.metadata().ok()?;
    Some((file.ino(), file.len(), file.modified().ok()?))
}

pub struct Reloader {
    path: PathBuf,
    sources: Vec<PathBuf>,
    /// Of `sources`, from just before they were last read.
    read: Vec<Version>,
    /// Those that were bound at the start.
    listeners: [(&'static str, String); 3],
}

impl Reloader {
    pub fn load(path: PathBuf) -> anyhow::Result<(Self, Setup)> {
        let before = version(&path);
        let setup = Setup::load(&path)?;
        let mut reloader = Self {
            sources: vec![path.clone()],
            read: vec![before],
            listeners: listeners(&setup.config),
            path,
        };
        reloader.watch(&setup.sources);
        Ok((reloader, setup))
    }

    /// Never ends.
    pub async fn run(mut self, daemon: &Daemon, mut hangup: Signal) {
        let mut seen = self.read.clone();
        let mut polls = 0u32;
        let mut rejection = None;
        loop {
            let signalled = tokio::time::timeout(POLL, hangup.recv()).await.is_ok();
            polls = polls.wrapping_add(1);
            let now: Vec<_> = self.sources.iter().map(|path| version(path)).collect();
            let changed = now != self.read;
            let retry = rejection.is_some() && polls.is_multiple_of(RETRY_EVERY_POLLS);
            // Half of a file can be valid, so one that is still being written is left alone.
            let at_rest = now == seen;
            seen.clone_from(&now);
            if signalled || (at_rest && (changed || retry)) {
                self.read = now;
                let why = block_in_place(|| self.reload(daemon)).err();
                let why = why.map(|why| format!("{why:#}"));
                let is_news = signalled || changed || why != rejection;
                if let Some(why) = why.as_ref().filter(|_| is_news) {
                    daemon.node.reload_failed(why);
                }
                rejection = why;
            }
        }
    }

    fn reload(&mut self, daemon: &Daemon) -> anyhow::Result<()> {
        let setup = Setup::load(&self.path)?;
        self.watch(&setup.sources);
        let wanted = listeners(&setup.config);
        let warnings = setup.warnings.clone();
        daemon.apply(setup)?;
        for warning in warnings {
            warn!("{warning}");
        }
        for (setting, _) in wanted.iter().filter(|one| !self.listeners.contains(one)) {
            warn!(setting, "a changed listener needs a restart");
        }
        Ok(())
    }

    /// A file that was already watched keeps its version, so a write during the read is not missed.
    fn watch(&mut self, sources: &[PathBuf]) {
        let known = |path: &PathBuf| self.sources.iter().position(|source| source == path);
        let version_of =
            |path: &PathBuf| known(path).map_or_else(|| version(path), |at| self.read[at]);
        self.read = sources.iter().map(version_of).collect();
        self.sources = sources.to_vec();
    }
}

fn listeners(config: &Config) -> [(&'static str, String); 3] {
    [
        ("http.listen", format!("{:?}", config.http_address())),
        ("serve.socket", format!("{:?}", config.serve.socket)),
        (
            "envoy.listen",
            format!("{:?}", config.envoy.as_ref().map(|envoy| envoy.listen)),
        ),
    ]
}
