//! Sockets, and the limit on connections.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};
use tokio::sync::watch;
use tracing::warn;

use super::Daemon;
use super::connection::{self, Protocol};
use super::workers::Workers;

/// A gateway opens its whole pool at once.
const BACKLOG: u32 = 4096;

pub enum Listener {
    Tcp(TcpListener, SocketAddr),
    Unix(UnixListener, PathBuf),
}

impl Listener {
    pub async fn tcp(address: SocketAddr) -> anyhow::Result<Self> {
        let listen = || {
            let socket = if address.is_ipv4() {
                TcpSocket::new_v4()
            } else {
                TcpSocket::new_v6()
            }?;
            socket.set_reuseaddr(true)?;
            // Accepted connections inherit it.
            socket.set_nodelay(true)?;
            socket.bind(address)?;
            let bound = socket.local_addr()?;
            io::Result::Ok(Self::Tcp(socket.listen(BACKLOG)?, bound))
        };
        listen().with_context(|| format!("cannot listen on {address}"))
    }

    pub async fn unix(path: &Path) -> anyhow::Result<Self> {
        let cannot_listen = || format!("cannot listen on {}", path.display());
        // A daemon that was killed leaves its socket behind. Anything else at the path stays.
        let is_socket = path
            .symlink_metadata()
            .is_ok_and(|file| file.file_type().is_socket());
        let is_dead = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        if is_socket && UnixStream::connect(path).await.is_err_and(is_dead) {
            std::fs::remove_file(path).with_context(cannot_listen)?;
        }
        let listener = UnixListener::bind(path).with_context(cannot_listen)?;
        Ok(Self::Unix(listener, path.to_owned()))
    }

    /// Serves connections until `closing` changes.
    pub async fn accept(
        self,
        daemon: Arc<Daemon>,
        protocol: Protocol,
        workers: Workers,
        mut closing: watch::Receiver<bool>,
    ) {
        let for_connections = closing.clone();
        let accept_one = async || -> io::Result<()> {
            let closing = &for_connections;
            // A stream belongs to the runtime that is entered when it is registered.
            match &self {
                Self::Tcp(listener, _) => {
                    let stream = listener.accept().await?.0.into_std()?;
                    let _worker = workers.least_busy().enter();
                    connection::open(TcpStream::from_std(stream)?, &daemon, &protocol, closing);
                }
                Self::Unix(listener, _) => {
                    let stream = listener.accept().await?.0.into_std()?;
                    let _worker = workers.least_busy().enter();
                    connection::open(UnixStream::from_std(stream)?, &daemon, &protocol, closing);
                }
            }
            Ok(())
        };
        loop {
            tokio::select! {
                _ = closing.changed() => return,
                accepted = accept_one() => if let Err(error) = accepted {
                    warn!(%error, "cannot accept a connection");
                    // Out of descriptors, most likely, and trying again at once would spin.
                    tokio::time::sleep(Duration::from_millis(100)).await;
                },
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            let _ = std::fs::remove_file(path);
        }
    }
}

impl fmt::Display for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(_, address) => address.fmt(f),
            Self::Unix(_, path) => path.display().fmt(f),
        }
    }
}

/// The usual soft limit of 1,024 is far below `max_connections`.
pub fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}
