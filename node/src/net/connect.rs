//! The life of a connection: dialling or accepting it, the hello, and reading its frames.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use quinn::{Connecting, Connection};
use tokio::{
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tracing::{debug, info};

use super::{
    Net, Tls,
    hello::{CLOSE_INCOMPATIBLE, Failure},
    session::{Channel, ReadFrameError, Session, read_frame},
};
use crate::metrics::Dropped;

/// A slower handshake is begun again, which beats QUIC's backoff when a partition heals.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);

/// Two for each peer in a fleet of 2,000.
const MAX_CONNECTIONS: usize = 4096;
const MAX_HANDSHAKES: usize = 256;

/// Beyond this many handshakes, a caller must first prove that its address is not forged.
const UNVALIDATED_HANDSHAKES: usize = 32;

/// Large frames of one peer that are being read or await their turn. Flow control holds back more.
const FRAMES_IN_HAND: usize = 8;

/// How long a connection made with old credentials stays open while its successor is dialled.
const ROTATION_GRACE: Duration = Duration::from_secs(3);

impl Net {
    /// Connects to `address` in the background, unless that is under way or has just failed.
    pub(super) fn dial(self: &Arc<Self>, address: SocketAddr) {
        if !self.peers.lock().begin_dial(address) {
            return;
        }
        let net = self.clone();
        tokio::spawn(async move {
            let mut rotations = net.tls.subscribe();
            let tls = rotations.borrow_and_update().clone();
            let name = tls.name.to_str();
            let session = match net
                .endpoint
                .connect_with(tls.client.clone(), address, &name)
            {
                Ok(connecting) => net.handshake(connecting, &tls).await,
                Err(error) => Err(Failure::Unreachable(error.to_string())),
            };
            match session {
                Ok(session) => net.serve(session, Some(address), rotations).await,
                Err(failure) => {
                    let refusal = net.report(address, failure, &tls);
                    let unanswered = refusal.is_none();
                    if net.peers.lock().dial_failed(address, refusal) && unanswered {
                        info!(peer = %address, "a peer does not answer over UDP; still trying");
                    }
                }
            }
        });
    }

    pub(super) async fn accept(self: Arc<Self>) {
        let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        while let Some(incoming) = self.endpoint.accept().await {
            let address = incoming.remote_address();
            let busy = MAX_HANDSHAKES - handshakes.available_permits() >= UNVALIDATED_HANDSHAKES;
            if busy && !incoming.remote_address_validated() {
                // The retry fails only for an address that is validated already.
                let _ = incoming.retry();
                continue;
            }
            let has_room = self.endpoint.open_connections() < MAX_CONNECTIONS;
            let permit = handshakes.clone().try_acquire_owned().ok();
            let Some(permit) = permit.filter(|_| has_room) else {
                let cause = format!(
                    "the limit is {MAX_CONNECTIONS} connections and {MAX_HANDSHAKES} handshakes"
                );
                self.warnings.warn(address, "refused a connection", &cause);
                incoming.refuse();
                continue;
            };
            let net = self.clone();
            tokio::spawn(async move {
                let mut rotations = net.tls.subscribe();
                let tls = rotations.borrow_and_update().clone();
                let session = match incoming.accept_with(Arc::new(tls.server.clone())) {
                    Ok(connecting) => net.handshake(connecting, &tls).await,
                    Err(error) => Err(error.into()),
                };
                drop(permit);
                match session {
                    Ok(session) => net.serve(session, None, rotations).await,
                    Err(failure) => drop(net.report(address, failure, &tls)),
                }
            });
        }
    }

    async fn handshake(&self, connecting: Connecting, tls: &Tls) -> Result<Session, Failure> {
        let attempt = async {
            let connection = connecting.await?;
            let peer = match tls.names_a_member(&connection) {
                true => self.hello.exchange(&connection).await,
                false => Err(Failure::Incompatible(format!(
                    "a member's certificate must carry the DNS name {}",
                    tls.name.to_str()
                ))),
            };
            if let Err(Failure::Incompatible(cause)) = &peer {
                connection.close(CLOSE_INCOMPATIBLE.into(), cause.as_bytes());
            }
            Ok(Session::new(connection, self.hello.id(), peer?))
        };
        let timed_out = |_| Err(Failure::Unreachable("no answer".to_owned()));
        timeout(HANDSHAKE_TIMEOUT, attempt)
            .await
            .unwrap_or_else(timed_out)
    }

    /// Logs a failed handshake, and returns its cause if an operator has to act on it.
    fn report(&self, address: SocketAddr, failure: Failure, tls: &Tls) -> Option<String> {
        let cause = match failure {
            Failure::Unreachable(cause) => {
                debug!(peer = %address, cause, "cannot reach a peer");
                return None;
            }
            Failure::Untrusted(detail) => format!("{} ({detail})", tls.credentials.mismatch()),
            Failure::Incompatible(cause) => cause,
        };
        self.warnings
            .warn(address, "cannot join with a peer", &cause);
        Some(cause)
    }

    async fn serve(
        self: Arc<Self>,
        session: Session,
        dialled: Option<SocketAddr>,
        mut rotations: watch::Receiver<Arc<Tls>>,
    ) {
        if session.peer == self.hello {
            match dialled {
                Some(address) => self.peers.lock().reached_self(address),
                // Closing now could cut off the hello that tells the dialling side the same.
                None => drop(session.connection.closed().await),
            }
            return;
        }
        let session = Arc::new(session);
        debug!(peer = session.peer.name, address = %session.peer.address, "connected");
        self.peers.lock().connected(&session, dialled);
        self.core.drive(|engine, now| {
            engine.discover(now, session.id);
            engine.suspect(session.id, false);
        });
        self.membership.greet(session.peer.address);

        // The peer was checked against credentials that may no longer be trusted.
        let retire = async {
            let _ = rotations.changed().await;
            if self.peers.lock().is_current(&session) {
                self.dial(session.peer.address);
            }
            sleep(ROTATION_GRACE).await;
        };
        let connection = &session.connection;
        tokio::select! {
            () = self.read_datagrams(connection, session.peer.address) => {}
            () = self.read_streams(connection, session.peer.address) => {}
            () = retire => connection.close(0u32.into(), b"credentials changed"),
        }
        debug!(peer = session.peer.name, cause = ?connection.close_reason(), "disconnected");
    }

    async fn read_datagrams(&self, connection: &Connection, from: SocketAddr) {
        while let Ok(frame) = connection.read_datagram().await {
            self.deliver(from, &frame);
            tokio::task::consume_budget().await;
        }
    }

    async fn read_streams(self: &Arc<Self>, connection: &Connection, from: SocketAddr) {
        let room = Arc::new(Semaphore::new(FRAMES_IN_HAND));
        while let Ok(permit) = room.clone().acquire_owned().await
            && let Ok(stream) = connection.accept_uni().await
        {
            let net = self.clone();
            tokio::spawn(async move {
                match read_frame(stream).await {
                    Ok(frame) => {
                        // Large frames take turns, and everything else runs between two of them.
                        let _turn = net.bulk.lock().await;
                        net.deliver(from, &frame);
                        tokio::task::yield_now().await;
                    }
                    Err(ReadFrameError::Lost) => {}
                    Err(error) => net.reject(from, &error.to_string()),
                }
                drop(permit);
            });
        }
    }

    fn deliver(&self, from: SocketAddr, frame: &[u8]) {
        let Some((channel, payload)) = Channel::split(frame) else {
            return self.reject(from, "the frame is for no known channel");
        };
        self.core.meters.received.add(channel.kind(), payload.len());
        let outcome = if channel == Channel::Chitchat {
            self.membership.deliver(from, payload)
        } else {
            let handled = self
                .core
                .drive(|engine, now| engine.handle_frame(now, payload));
            handled.map_err(|error| error.to_string())
        };
        if let Err(cause) = outcome {
            self.reject(from, &cause);
        }
    }

    fn reject(&self, from: SocketAddr, cause: &str) {
        self.core.meters.dropped(Dropped::Malformed);
        self.warnings.warn(from, "refused a frame", cause);
    }
}
