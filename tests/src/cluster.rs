//! A cluster of processes that share a directory and a secret.

use std::{fs, path::Path};

use driftgate::Secret;
use tempfile::TempDir;

use crate::{Daemon, free_address, wait_until};

/// Real nodes on loopback, stopped when this is dropped.
pub struct Cluster {
    /// The nodes. Each has all of them as seeds.
    pub nodes: Vec<Daemon>,
    directory: TempDir,
}

impl Cluster {
    /// Starts `size` nodes whose files end with `toml`, and waits until they are one cluster.
    pub fn start(size: usize, toml: &str) -> Self {
        Self::builder(size, toml).start()
    }

    /// Like [`start`](Self::start), with more settings.
    pub fn builder(size: usize, toml: &str) -> ClusterBuilder {
        ClusterBuilder {
            size,
            toml: toml.to_owned(),
            cluster_keys: String::new(),
            http_keys: String::new(),
        }
    }

    /// Where the nodes' files are, `cluster.key` among them.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Starts every node at once, and waits until they are one cluster.
    pub fn start_all(&mut self) {
        self.nodes.iter_mut().for_each(Daemon::spawn);
        self.wait_until_formed();
    }

    /// Waits until every started node is ready and has exactly the started nodes as members.
    pub fn wait_until_formed(&mut self) {
        let started = self.nodes.iter_mut().filter(|node| node.pid().is_some());
        let mut started: Vec<_> = started.collect();
        started.iter_mut().for_each(|node| node.wait_until_ready());
        wait_until("the nodes are one cluster", || {
            let formed = |node: &&mut Daemon| node.members() == started.len() && node.is_ready();
            started.iter().all(formed)
        });
    }
}

/// The settings of a [`Cluster`].
#[must_use]
pub struct ClusterBuilder {
    size: usize,
    toml: String,
    cluster_keys: String,
    http_keys: String,
}

impl ClusterBuilder {
    /// Adds lines to each `[cluster]` table.
    pub fn cluster_keys(mut self, lines: &str) -> Self {
        self.cluster_keys += &format!("{lines}\n");
        self
    }

    /// Adds lines to each `[http]` table.
    pub fn http_keys(mut self, lines: &str) -> Self {
        self.http_keys += &format!("{lines}\n");
        self
    }

    /// Writes the files, and starts nothing.
    pub fn prepare(self) -> Cluster {
        let directory = TempDir::new().expect("a temporary directory");
        let secret = Secret::generate();
        fs::write(directory.path().join("cluster.key"), secret.expose()).expect("a secret file");
        let addresses: Vec<_> = (0..self.size).map(|_| free_address()).collect();
        let seeds: Vec<_> = addresses.iter().map(ToString::to_string).collect();
        let Self {
            toml,
            cluster_keys,
            http_keys,
            ..
        } = self;
        let node = |(index, quic)| {
            let http = free_address();
            let path = directory.path().join(format!("node-{index}.toml"));
            let text = format!(
                "[cluster]\nlisten = \"{quic}\"\nseeds = {seeds:?}\n\
                 secret_file = \"cluster.key\"\n{cluster_keys}\n\
                 [http]\nlisten = \"{http}\"\n{http_keys}\n{toml}"
            );
            fs::write(&path, text).expect("a configuration file");
            Daemon::new(path, http, quic)
        };
        Cluster {
            nodes: addresses.into_iter().enumerate().map(node).collect(),
            directory,
        }
    }

    /// Starts the nodes, and waits until they are one cluster.
    pub fn start(self) -> Cluster {
        let mut cluster = self.prepare();
        cluster.start_all();
        cluster
    }
}
