//! Frames over one authenticated connection.
//!
//! A frame is a channel byte and a payload. A small one is a datagram, which QUIC sends ahead of
//! stream data; a large one gets a stream of its own, behind its length.

use std::{sync::Arc, time::Duration};

use bytes::{BufMut, Bytes};
use driftgate_crdt::{MAX_FRAME, NodeId};
use quinn::{Connection, RecvStream};
use tokio::{
    sync::{Mutex, Semaphore},
    time::Instant,
};

use super::hello::Hello;
use crate::metrics::{Dropped, Kind};

/// Fits the smallest packet that QUIC allows.
const MAX_DATAGRAM: usize = 1100;

/// The channel byte and the engine's largest frame, which is larger than any of chitchat's.
const MAX_LENGTH: usize = 1 + MAX_FRAME;

/// Large frames that may wait for a slow peer. The protocol repairs what is dropped beyond that.
const QUEUE_BYTES: usize = 4 << 20;

/// Two connections made within this time of each other come from both nodes dialling at once.
const SIMULTANEOUS: Duration = Duration::from_secs(1);

/// What a frame carries.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Channel {
    /// The engine's counters and loans.
    Limiter = 0,
    /// The engine's heartbeats.
    Roster = 1,
    Chitchat = 2,
}

impl Channel {
    pub(super) fn split(frame: &[u8]) -> Option<(Self, &[u8])> {
        let (tag, payload) = frame.split_first()?;
        let channels = [Self::Limiter, Self::Roster, Self::Chitchat];
        Some((*channels.get(usize::from(*tag))?, payload))
    }

    pub(super) fn kind(self) -> Kind {
        match self {
            Self::Limiter => Kind::Limiter,
            Self::Roster | Self::Chitchat => Kind::Membership,
        }
    }
}

/// A connection whose peer has proved its membership and said who it is.
pub(super) struct Session {
    pub(super) connection: Connection,
    pub(super) peer: Hello,
    pub(super) id: NodeId,
    /// Dialled by the node with the lower id: the one that both sides keep of a simultaneous pair.
    preferred: bool,
    since: Instant,
    queue: Arc<Semaphore>,
    /// Held while a large frame is written. The peer reads only its oldest few streams, so later
    /// ones must not take the flow-control credit that those need to finish.
    writing: Arc<Mutex<()>>,
}

impl Session {
    pub(super) fn new(connection: Connection, own: NodeId, peer: Hello) -> Self {
        let id = peer.id();
        Self {
            preferred: connection.side().is_client() == (own < id),
            connection,
            peer,
            id,
            since: Instant::now(),
            queue: Arc::new(Semaphore::new(QUEUE_BYTES)),
            writing: Arc::default(),
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.connection.close_reason().is_none()
    }

    /// The newest connection wins, because an older one may lead to a process that is gone.
    pub(super) fn replaces(&self, old: &Self) -> bool {
        let simultaneous = old.peer == self.peer && old.since.elapsed() < SIMULTANEOUS;
        !(simultaneous && old.preferred && !self.preferred && old.is_open())
    }

    /// Never waits.
    pub(super) fn send(&self, channel: Channel, payload: &[u8]) -> Result<(), Dropped> {
        let length = 1 + payload.len();
        let as_datagram = length <= MAX_DATAGRAM;
        let mut frame = Vec::with_capacity(4 + length);
        if !as_datagram {
            frame.put_u32(length as u32);
        }
        frame.push(channel as u8);
        frame.extend_from_slice(payload);
        let frame = Bytes::from(frame);

        if as_datagram {
            let sent = self.connection.send_datagram(frame);
            return sent.map_err(|_| Dropped::Unreachable);
        }
        let room = self.queue.clone().try_acquire_many_owned(length as u32);
        let room = room.map_err(|_| Dropped::SlowPeer)?;
        let (connection, writing) = (self.connection.clone(), self.writing.clone());
        tokio::spawn(async move {
            let _turn = writing.lock().await;
            if let Ok(mut stream) = connection.open_uni().await {
                // A failed write is a lost frame, like any other.
                let _ = stream.write_chunk(frame).await;
            }
            drop(room);
        });
        Ok(())
    }
}

/// Reads the frame on a stream. Its length is checked before any of it is buffered.
pub(super) async fn read_frame(mut stream: RecvStream) -> Result<Vec<u8>, ReadFrameError> {
    let mut length = [0; 4];
    stream.read_exact(&mut length).await?;
    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_LENGTH {
        return Err(ReadFrameError::TooLong(length));
    }
    // Not `read_to_end`: it reads out of order, and after an ordered read quinn then counts a
    // retransmitted packet twice, which loses the frame and can panic.
    let mut frame = vec![0; length];
    stream.read_exact(&mut frame).await?;
    match stream.read(&mut [0]).await {
        Ok(None) => Ok(frame),
        Ok(Some(_)) => Err(ReadFrameError::WrongLength),
        Err(_) => Err(ReadFrameError::Lost),
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum ReadFrameError {
    #[error("a frame of {0} bytes is over the limit of {MAX_LENGTH}")]
    TooLong(usize),
    #[error("a frame is not as long as it says")]
    WrongLength,
    #[error("the connection was lost")]
    Lost,
}

impl From<quinn::ReadExactError> for ReadFrameError {
    fn from(error: quinn::ReadExactError) -> Self {
        match error {
            quinn::ReadExactError::FinishedEarly(_) => Self::WrongLength,
            quinn::ReadExactError::ReadError(_) => Self::Lost,
        }
    }
}
