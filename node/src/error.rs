//! Why a call to a node failed.

use std::{io, net::SocketAddr, path::PathBuf};

use crate::ConfigError;

/// Why a node could not start, or could not do what was asked. A check itself never fails.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The configuration, the secret or the certificates cannot be used.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The cluster's UDP port cannot be bound.
    #[error("cannot listen for peers on {address}")]
    Listen {
        /// The `listen` setting.
        address: SocketAddr,
        /// What the operating system said.
        source: io::Error,
    },
    /// The node cannot tell at which address its peers reach it.
    #[error("cannot tell where peers reach this node; set `advertise` in [cluster] to its address")]
    Advertise(#[source] io::Error),
    /// The state file cannot be used, and starting without it would lose what it holds.
    #[error("cannot use the state file {}", path.display())]
    StateFile {
        /// The `state_file` setting.
        path: PathBuf,
        /// What is wrong.
        source: io::Error,
    },
    /// The operating system would not give the node its thread.
    #[error("cannot start the node's thread")]
    Thread(#[source] io::Error),
    /// No policy has this name.
    #[error("there is no policy named {name:?}")]
    UnknownPolicy {
        /// The name that was asked for.
        name: String,
    },
    /// The policy has no such plan.
    #[error("policy {policy:?} has no plan named {plan:?}")]
    UnknownPlan {
        /// The policy.
        policy: String,
        /// The name that was asked for.
        plan: String,
    },
    /// Only a member that has gone silent can be forgotten.
    #[error("no silent member is named {name:?}; a live member cannot be forgotten")]
    NotSilent {
        /// The name that was asked for.
        name: String,
    },
}
