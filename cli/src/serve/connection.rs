//! One connection, and its protection from slow and idle callers.
//!
//! hyper's own header timeout arms a timer for every request, and cannot tell an idle connection
//! from a slow one. Here a request only notes its phase, and one slow tick looks at that.

use std::convert::Infallible;
use std::fmt;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulConnection;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::sync::watch;

use super::metrics::Rejected;
use super::{Daemon, grpc, routes};

/// How long a request's head may take to arrive, and then its body.
pub const RECEIVE_TIMEOUT: Duration = Duration::from_secs(4);
/// Longer than gateways keep an idle connection, so that they are the ones to close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const TICK: Duration = Duration::from_secs(2);
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 1024;

#[derive(Clone)]
pub enum Protocol {
    Http,
    Grpc(grpc::Services),
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Http => "HTTP",
            Self::Grpc(_) => "gRPC",
        })
    }
}

/// Serves `stream` in a task of its own, or turns it away if there are too many.
pub fn open<S>(
    mut stream: S,
    daemon: &Arc<Daemon>,
    protocol: &Protocol,
    closing: &watch::Receiver<bool>,
) where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let open = usize::try_from(daemon.metrics.connections.get()).unwrap_or_default();
    if open >= daemon.in_force().config.serve.max_connections {
        daemon.metrics.count(Rejected::Connections);
        if let Protocol::Http = protocol {
            const FULL: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\n\
                retry-after: 1\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
            tokio::spawn(async move { stream.write_all(FULL).await });
        }
        return;
    }

    daemon.metrics.connections.inc();
    let session = Arc::new(Session {
        daemon: Arc::clone(daemon),
        phase: AtomicU64::new(RECEIVING),
    });
    let stream = TokioIo::new(Watched {
        stream,
        session: Arc::clone(&session),
    });
    let closing = closing.clone();
    match protocol.clone() {
        Protocol::Http => tokio::spawn(async move {
            let session = &*session;
            let service = service_fn(move |request| {
                session.enter(ANSWERING);
                routes::answer(&session.daemon, request).map(move |response| {
                    session.enter(IDLE);
                    Ok::<_, Infallible>(response)
                })
            });
            let connection = http1::Builder::new()
                .max_buf_size(MAX_HEAD_BYTES)
                .header_read_timeout(None)
                // Answers are small, so a copy is cheaper than a vectored write.
                .writev(false)
                .serve_connection(stream, service);
            session.drive(connection, closing).await;
        }),
        Protocol::Grpc(services) => tokio::spawn(async move {
            let session = &*session;
            let service = service_fn(move |request| {
                // For good: from here on, pings find a caller that has gone.
                session.enter(ANSWERING);
                services.answer(request)
            });
            let connection = http2::Builder::new(TokioExecutor::new())
                .timer(TokioTimer::new())
                .keep_alive_interval(Duration::from_secs(60))
                .max_concurrent_streams(MAX_STREAMS)
                .serve_connection(stream, service);
            session.drive(connection, closing).await;
        }),
    };
}

const IDLE: u64 = 0;
const RECEIVING: u64 = 1;
const ANSWERING: u64 = 2;
const PHASES: u64 = 4;

struct Session {
    daemon: Arc<Daemon>,
    /// The phase, plus `PHASES` for each change, so that equal readings mean that nothing happened.
    /// Only the connection's task touches it.
    phase: AtomicU64,
}

impl Session {
    fn enter(&self, phase: u64) {
        let changes = self.phase.load(Relaxed) / PHASES;
        self.phase.store((changes + 1) * PHASES + phase, Relaxed);
    }

    fn phase(&self) -> u64 {
        self.phase.load(Relaxed) % PHASES
    }

    async fn drive(&self, connection: impl GracefulConnection, mut closing: watch::Receiver<bool>) {
        let mut connection = pin!(connection);
        let mut stalled = pin!(self.stalled());
        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = &mut stalled => return,
            _ = closing.changed() => connection.as_mut().graceful_shutdown(),
        }
        tokio::select! {
            _ = connection => {}
            () = stalled => {}
        }
    }

    /// Ends when the connection has stayed in one phase for too long.
    async fn stalled(&self) {
        let (mut seen, mut unchanged) = (self.phase.load(Relaxed), Duration::ZERO);
        loop {
            tokio::time::sleep(TICK).await;
            let now = self.phase.load(Relaxed);
            unchanged = if now == seen {
                unchanged + TICK
            } else {
                Duration::ZERO
            };
            seen = now;
            match self.phase() {
                RECEIVING if unchanged >= RECEIVE_TIMEOUT => {
                    return self.daemon.metrics.count(Rejected::Slow);
                }
                IDLE if unchanged >= IDLE_TIMEOUT => return,
                _ => {}
            }
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.daemon.metrics.connections.dec();
    }
}

/// A stream that notes when a request starts to arrive.
struct Watched<S> {
    stream: S,
    session: Arc<Session>,
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(cx, buf);
        if read.is_ready() && self.session.phase() == IDLE {
            self.session.enter(RECEIVING);
        }
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
