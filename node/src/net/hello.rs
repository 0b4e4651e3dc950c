//! The first message in each direction: who is speaking, and in which version.

use std::net::SocketAddr;

use driftgate_crdt::{NodeId, WIRE_VERSION};
use quinn::{Connection, ConnectionError, ReadError, ReadToEndError, WriteError};
use serde::{Deserialize, Serialize};

const MAX_BYTES: usize = 4096;

/// JSON, so that any two releases can at least read each other's `wire`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(super) wire: u32,
    pub(crate) name: String,
    pub(crate) incarnation: u64,
    pub(crate) address: SocketAddr,
}

/// Why a connection did not become a session.
#[derive(Debug)]
pub(super) enum Failure {
    /// The network, or a peer that is down. Worth another try, not a warning.
    Unreachable(String),
    /// TLS failed on a certificate.
    Untrusted(String),
    /// The peer answered, and an operator has to put something right.
    Incompatible(String),
}

/// The code that a connection is closed with when its reason is for the peer's operator.
pub(super) const CLOSE_INCOMPATIBLE: u32 = 1;

impl Hello {
    pub(crate) fn new(name: String, incarnation: u64, address: SocketAddr) -> Self {
        Self {
            wire: WIRE_VERSION.into(),
            name,
            incarnation,
            address,
        }
    }

    pub(super) fn id(&self) -> NodeId {
        NodeId::of(&self.name)
    }

    /// Sends this hello on the connection's first stream, and returns the peer's.
    pub(super) async fn exchange(&self, connection: &Connection) -> Result<Self, Failure> {
        let mut stream = connection.open_uni().await?;
        let ours = serde_json::to_vec(self).expect("a hello is plain data");
        stream.write_all(&ours).await?;
        drop(stream);
        let theirs = connection
            .accept_uni()
            .await?
            .read_to_end(MAX_BYTES)
            .await?;
        self.read_reply(&theirs)
    }

    fn read_reply(&self, bytes: &[u8]) -> Result<Self, Failure> {
        #[derive(Deserialize)]
        struct Version {
            wire: u32,
        }
        let malformed = |error| Failure::Incompatible(format!("the hello is malformed: {error}"));
        let Version { wire } = serde_json::from_slice(bytes).map_err(malformed)?;
        if wire != self.wire {
            return Err(Failure::Incompatible(format!(
                "node {} speaks wire version {} and its peer speaks wire version {wire}; \
                 run releases with the same wire version",
                self.name, self.wire
            )));
        }
        let theirs: Self = serde_json::from_slice(bytes).map_err(malformed)?;
        if theirs.name == self.name && theirs != *self {
            return Err(Failure::Incompatible(format!(
                "two running nodes are named {}; give each its own `name` or `advertise`",
                self.name
            )));
        }
        Ok(theirs)
    }
}

impl From<ConnectionError> for Failure {
    fn from(error: ConnectionError) -> Self {
        // RFC 9001, section 4.8: QUIC carries TLS alerts in this range of error codes.
        let is_alert = |code| (0x100..0x200).contains(&u64::from(code));
        match &error {
            ConnectionError::TransportError(ours) if is_alert(ours.code) => {
                Self::Untrusted(error.to_string())
            }
            ConnectionError::ConnectionClosed(theirs) if is_alert(theirs.error_code) => {
                Self::Untrusted(error.to_string())
            }
            ConnectionError::ApplicationClosed(close)
                if close.error_code == CLOSE_INCOMPATIBLE.into() =>
            {
                Self::Incompatible(String::from_utf8_lossy(&close.reason).into_owned())
            }
            _ => Self::Unreachable(error.to_string()),
        }
    }
}

impl From<WriteError> for Failure {
    fn from(error: WriteError) -> Self {
        match error {
            WriteError::ConnectionLost(error) => error.into(),
            other => Self::Unreachable(other.to_string()),
        }
    }
}

impl From<ReadToEndError> for Failure {
    fn from(error: ReadToEndError) -> Self {
        match error {
            ReadToEndError::Read(ReadError::ConnectionLost(error)) => error.into(),
            ReadToEndError::Read(other) => Self::Unreachable(other.to_string()),
            ReadToEndError::TooLong => {
                Self::Incompatible(format!("the hello is longer than {MAX_BYTES} bytes"))
            }
        }
    }
}
