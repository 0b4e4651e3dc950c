//! The cluster's transport: QUIC with mutual TLS, and chitchat over the same port.
//!
//! Delivery is best effort, as the protocol expects. A frame for a peer that is not connected is
//! dropped, and starts a dial.

mod congestion;
mod connect;
mod credentials;
mod hello;
mod membership;
mod peers;
mod seeds;
mod session;
#[cfg(test)]
mod tests;
mod tls;
mod warnings;

use std::{
    collections::BTreeSet,
    io,
    net::{SocketAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use driftgate_crdt::{NodeId, Transmit};
use parking_lot::Mutex;
use quinn::{Endpoint, TokioRuntime};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use self::{
    credentials::Credentials,
    hello::Hello,
    membership::Membership,
    peers::{Peers, Route},
    seeds::Seeds,
    session::Channel,
    warnings::Warnings,
};
use crate::{ClusterConfig, Error, core::Core, metrics::Dropped, status::Cause};
pub(crate) use tls::Tls;

/// How often seeds that are not connected are dialled.
const DIAL_INTERVAL: Duration = Duration::from_millis(500);

/// How often seeds are resolved, and the credentials read, again.
const REFRESH_INTERVAL: Duration = Duration::from_secs(3);

/// Room for every peer's burst while this node is busy. The kernel may grant less.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;

/// A bound socket, and all else that can fail, before there is an engine to serve.
pub(crate) struct Binding {
    socket: UdpSocket,
    tls: Tls,
    seeds: Seeds,
    cluster: ClusterConfig,
    /// Where peers reach this node.
    pub(crate) address: SocketAddr,
}

impl Binding {
    pub(crate) async fn open(cluster: &ClusterConfig) -> Result<Self, Error> {
        let tls = Tls::load(cluster)?;
        let cannot_listen = |source| Error::Listen {
            address: cluster.listen,
            source,
        };
        let socket = UdpSocket::bind(cluster.listen).map_err(cannot_listen)?;
        let local = socket.local_addr().map_err(cannot_listen)?;
        let _ = socket2::SockRef::from(&socket).set_recv_buffer_size(SOCKET_BUFFER_BYTES);

        let mut seeds = Seeds::new(local);
        seeds.refresh(&cluster.seeds).await;
        let address = advertised(cluster, local, &seeds).await;
        Ok(Self {
            address: address.map_err(Error::Advertise)?,
            socket,
            tls,
            seeds,
            cluster: cluster.clone(),
        })
    }
}

async fn advertised(
    cluster: &ClusterConfig,
    local: SocketAddr,
    seeds: &Seeds,
) -> io::Result<SocketAddr> {
    match &cluster.advertise {
        Some(host) => Ok(seeds::reachable_from(local, seeds::lookup(host).await?)?[0]),
        None if !local.ip().is_unspecified() => Ok(local),
        None => {
            let unknown = || io::Error::other(format!("no seed has a route from {local}"));
            Ok((seeds.source_ip().ok_or_else(unknown)?, local.port()).into())
        }
    }
}

/// This node's connections to its peers. Its tasks run on the driver's thread.
pub(crate) struct Net {
    core: Arc<Core>,
    hello: Hello,
    endpoint: Endpoint,
    cluster: watch::Sender<ClusterConfig>,
    tls: watch::Sender<Arc<Tls>>,
    /// Why the credentials on disk are not the ones in use.
    stale_credentials: Mutex<Option<String>>,
    seeds: Mutex<Seeds>,
    peers: Mutex<Peers>,
    membership: Membership,
    /// Held while a large frame is handled.
    bulk: tokio::sync::Mutex<()>,
    warnings: Warnings,
}

impl Net {
    pub(crate) async fn start(
        binding: Binding,
        core: Arc<Core>,
        name: String,
        incarnation: u64,
    ) -> Result<Arc<Self>, Error> {
        let Binding { tls, cluster, .. } = binding;
        let server = Some(tls.server.clone());
        let runtime = Arc::new(TokioRuntime);
        let endpoint = Endpoint::new(tls.endpoint(&name), server, binding.socket, runtime);
        let endpoint = endpoint.map_err(|source| Error::Listen {
            address: cluster.listen,
            source,
        })?;
        let net = Arc::new(Self {
            core,
            hello: Hello::new(name, incarnation, binding.address),
            endpoint,
            cluster: watch::Sender::new(cluster),
            tls: watch::Sender::new(Arc::new(tls)),
            stale_credentials: Mutex::default(),
            seeds: Mutex::new(binding.seeds),
            peers: Mutex::default(),
            membership: Membership::default(),
            bulk: tokio::sync::Mutex::default(),
            warnings: Warnings::new(),
        });
        net.start_membership().await;
        // Before the first check, the engine must know how many members to assume.
        let expected = net.dial_seeds();
        net.core.drive(|engine, now| engine.expect(now, expected));
        tokio::spawn(net.clone().accept());
        tokio::spawn(net.clone().keep_dialling(expected));
        tokio::spawn(net.clone().keep_fresh());
        Ok(net)
    }

    pub(crate) fn address_of(&self, member: NodeId) -> Option<SocketAddr> {
        self.peers.lock().address_of(member)
    }

    /// One key for `purpose` from each cluster secret.
    pub(crate) fn derive_keys(&self, purpose: &str) -> Vec<[u8; 32]> {
        match &self.tls.borrow().credentials {
            Credentials::Secrets(secrets) => secrets.iter().map(|s| s.derive(purpose)).collect(),
            Credentials::Certificates(_) => Vec::new(),
        }
    }

    pub(crate) fn transmit(self: &Arc<Self>, transmit: Transmit) {
        let route = self.peers.lock().route_to_member(transmit.to);
        let channel = match transmit.membership {
            true => Channel::Roster,
            false => Channel::Limiter,
        };
        self.send(route, channel, &transmit.frame);
    }

    fn send(self: &Arc<Self>, route: Route, channel: Channel, payload: &[u8]) {
        let sent = match route {
            Route::Session(session) => session.send(channel, payload),
            Route::Dial(address) => {
                self.dial(address);
                Err(Dropped::Unreachable)
            }
            Route::Unknown => Err(Dropped::Unreachable),
        };
        match sent {
            Ok(()) => self.core.meters.sent.add(channel.kind(), payload.len()),
            Err(reason) => self.core.meters.dropped(reason),
        }
    }

    /// Takes new seeds and credentials.
    pub(crate) fn reconfigure(&self, cluster: &ClusterConfig, tls: Tls) {
        self.cluster.send_replace(cluster.clone());
        self.rotate(tls);
    }

    fn rotate(&self, tls: Tls) {
        if tls.credentials != self.tls.borrow().credentials {
            self.tls.send_replace(Arc::new(tls));
            self.core.bump_version();
            info!("the cluster credentials changed; connecting to every peer again");
        }
    }

    /// What is wrong with the transport, if anything.
    pub(crate) fn troubles(&self) -> Vec<(Cause, String)> {
        let refusals = self.peers.lock().refusals().into_iter();
        let mut troubles: Vec<_> = refusals
            .map(|(peer, why)| {
                (
                    Cause::PeerRefused,
                    format!("cannot join with {peer}: {why}"),
                )
            })
            .collect();
        for (seed, why) in self.seeds.lock().failures() {
            troubles.push((
                Cause::SeedUnresolved,
                format!("cannot use the seed {seed}: {why}"),
            ));
        }
        if let Some(why) = &*self.stale_credentials.lock() {
            let cause = format!("the credentials cannot be read again: {why}");
            troubles.push((Cause::CredentialsUnreadable, cause));
        }
        if self.membership.has_stopped() {
            let cause = "member discovery has stopped; restart this node".to_owned();
            troubles.push((Cause::Stalled, cause));
        }
        troubles
    }

    /// Tells the peers, so that they need not wait for a timeout.
    pub(crate) async fn close(&self) {
        // Closing discards what is unsent, so the last frames get a moment first.
        sleep(Duration::from_millis(10)).await;
        self.endpoint.close(0u32.into(), b"shutting down");
        let _ = timeout(Duration::from_millis(100), self.endpoint.wait_idle()).await;
    }

    /// Returns how many members the seeds imply, this node included.
    fn dial_seeds(self: &Arc<Self>) -> usize {
        let (seeds, unresolved) = {
            let seeds = self.seeds.lock();
            (seeds.addresses(), seeds.unresolved())
        };
        let mut members = BTreeSet::from([self.hello.address]);
        for seed in seeds.into_iter().filter(|seed| *seed != self.hello.address) {
            let route = self.peers.lock().route_to_address(seed);
            if let Route::Dial(address) = route {
                self.dial(address);
            }
            members.insert(self.peers.lock().canonical(seed, &self.hello));
        }
        members.len() + unresolved
    }

    async fn keep_dialling(self: Arc<Self>, mut expected: usize) {
        loop {
            sleep(DIAL_INTERVAL).await;
            let before = std::mem::replace(&mut expected, self.dial_seeds());
            let connected = self.peers.lock().connected_members();
            self.core.drive(|engine, now| {
                if expected != before {
                    engine.expect(now, expected);
                }
                // The engine forgets a stranger sooner than a connection to it times out.
                connected
                    .into_iter()
                    .for_each(|id| engine.discover(now, id));
            });
        }
    }

    /// Follows DNS, and the credential files, which other tools replace without telling the node.
    async fn keep_fresh(self: Arc<Self>) {
        let mut reloads = self.cluster.subscribe();
        loop {
            let _ = timeout(REFRESH_INTERVAL, reloads.changed()).await;
            let cluster = reloads.borrow_and_update().clone();
            let mut seeds = self.seeds.lock().clone();
            seeds.refresh(&cluster.seeds).await;
            *self.seeds.lock() = seeds;
            self.peers.lock().prune();

            let current = self.tls.borrow().clone();
            let read = tokio::task::spawn_blocking(move || {
                let changed = Credentials::load(&cluster)? != current.credentials;
                changed.then(|| Tls::load(&cluster)).transpose()
            });
            let Ok(outcome) = read.await else { continue };
            let error = outcome.as_ref().err().map(ToString::to_string);
            let before = std::mem::replace(&mut *self.stale_credentials.lock(), error);
            match outcome {
                // A reload in the meantime has the newer word.
                Ok(Some(tls)) if matches!(reloads.has_changed(), Ok(false)) => self.rotate(tls),
                Err(error) if before.is_none() => warn!(%error, "keeping the old credentials"),
                _ => {}
            }
        }
    }
}
