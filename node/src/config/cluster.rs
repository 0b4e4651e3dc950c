//! The `[cluster]` table.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use driftgate_crdt::{MAX_MEMBERS, OnPartition, Settings, text::Span};
use serde::{Deserialize, Deserializer};

use super::{Invalid, Secret, check_label, values};

/// The DNS name in a member's certificate, unless the operator chooses another.
pub(crate) const DEFAULT_CERT_NAME: &str = "driftgate";

const DEFAULT_PORT: u16 = 7946;

/// How a node finds its peers, trusts them, and treats their silence.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ClusterConfig {
    /// The UDP address for QUIC. Port 0 takes a free port.
    #[serde(deserialize_with = "values::listen")]
    pub listen: SocketAddr,
    /// The `host:port` at which peers reach this node, if that is not `listen`.
    pub advertise: Option<String>,
    /// Some of the members, as `host:port`. They may include this node.
    #[serde(deserialize_with = "seeds")]
    pub seeds: Vec<String>,
    /// A file with the cluster secret. During a rotation it has several, one on each line.
    pub secret_file: Option<PathBuf>,
    /// Secrets given in code or by `DRIFTGATE_SECRET`, which take the place of `secret_file`.
    /// The node proves itself with the first, and accepts peers that have any of them.
    #[serde(skip)]
    pub secrets: Vec<Secret>,
    /// The operator's own certificates, in place of a secret.
    pub certificates: Option<Certificates>,
    /// Nodes that are close to each other share a region. A key's holders are spread over regions.
    pub region: String,
    /// The longest that a loan lives, and that a connected node's view lags.
    #[serde(deserialize_with = "span")]
    pub drift_window: Duration,
    /// What to do about silent members.
    pub on_partition: OnPartition,
    /// How long a member is silent before `on_partition` applies.
    #[serde(deserialize_with = "span")]
    pub failover_after: Duration,
    /// How long a member is silent before a side that took over its share forgets it.
    #[serde(deserialize_with = "span")]
    pub forget_after: Duration,
    /// How many members to assume until the node has met them, if its seeds resolve to fewer.
    pub expected_nodes: usize,
}

/// The `[cluster.certificates]` table: PEM files for mutual TLS.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Certificates {
    /// The authorities that sign members' certificates.
    pub ca_file: PathBuf,
    /// This node's certificate, followed by any intermediates.
    pub cert_file: PathBuf,
    /// This node's private key.
    pub key_file: PathBuf,
    /// The DNS name that every member's certificate carries. The default is `driftgate`.
    #[serde(default = "default_cert_name")]
    pub name: String,
}

fn default_cert_name() -> String {
    DEFAULT_CERT_NAME.to_owned()
}

impl Default for ClusterConfig {
    fn default() -> Self {
        let settings = Settings::default();
        Self {
            listen: (Ipv4Addr::LOCALHOST, DEFAULT_PORT).into(),
            advertise: None,
            seeds: Vec::new(),
            secret_file: None,
            secrets: Vec::new(),
            certificates: None,
            region: "default".to_owned(),
            drift_window: settings.drift_window,
            on_partition: settings.on_partition,
            failover_after: settings.failover_after,
            forget_after: settings.forget_after,
            expected_nodes: settings.expected_nodes,
        }
    }
}

impl ClusterConfig {
    /// A cluster with every other setting at its default.
    pub fn new(
        listen: SocketAddr,
        seeds: impl IntoIterator<Item = impl ToString>,
        secret: Secret,
    ) -> Self {
        Self {
            listen,
            seeds: seeds.into_iter().map(|seed| seed.to_string()).collect(),
            secrets: vec![secret],
            ..Self::default()
        }
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        let invalid = |key, message: &str| Err(Invalid::at("cluster", None, key, message));
        check_label("cluster", "region", &self.region)?;
        if self.seeds.len() > MAX_MEMBERS {
            return invalid("seeds", &format!("there are more than {MAX_MEMBERS} seeds"));
        }
        let seeds = self.seeds.iter().map(|seed| ("seeds", seed));
        for (key, address) in seeds.chain(self.advertise.iter().map(|own| ("advertise", own))) {
            if !can_be_dialled(address) {
                let message = format!(
                    "{address:?} in `{key}` is not a host and port that a peer can reach, such as \
                     \"10.0.0.1:{DEFAULT_PORT}\", \"[fd00::1]:{DEFAULT_PORT}\" or \
                     \"peers.internal:{DEFAULT_PORT}\""
                );
                return invalid(key, &message);
            }
        }
        if self.certificates.is_some() && self.secret_file.is_some() {
            let message = "use either `secret_file` or [cluster.certificates], not both";
            return invalid("secret_file", message);
        }
        Ok(())
    }

    pub(super) fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let certificates = self.certificates.iter_mut();
        certificates
            .flat_map(|files| {
                [
                    &mut files.ca_file,
                    &mut files.cert_file,
                    &mut files.key_file,
                ]
            })
            .chain(&mut self.secret_file)
    }
}

fn can_be_dialled(text: &str) -> bool {
    if let Ok(address) = text.parse::<SocketAddr>() {
        return !address.ip().is_unspecified() && address.port() != 0;
    }
    text.split_once(':').is_some_and(|(host, port)| {
        let in_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_');
        !host.is_empty() && host.chars().all(in_name) && port.parse::<u16>().is_ok_and(|p| p != 0)
    })
}

fn span<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    Span::deserialize(from).map(|span| span.0)
}

fn seeds<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    values::list(from, |text| {
        let seeds = text.split([',', ' ']);
        seeds.filter(|seed| !seed.is_empty()).collect()
    })
}
