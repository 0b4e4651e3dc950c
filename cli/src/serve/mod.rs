//! `driftgate serve`: a node behind an HTTP API, forward-auth and Envoy's rate limit service.

mod checks;
mod connection;
mod cost;
mod daemon;
mod forward_auth;
mod grpc;
mod listener;
mod metrics;
mod operator;
mod reload;
mod reply;
mod reservations;
mod routes;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use driftgate::{Config, Node};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tracing::{info, warn};

pub use self::checks::{MAX_LIMITS, whole_seconds};
use self::connection::Protocol;
pub use self::daemon::{Daemon, InForce, Policy};
use self::listener::Listener;
use self::reload::Reloader;
use self::workers::Workers;
use crate::Outcome;
use crate::setup::ConfigFile;

/// How long requests under way may take once the listeners have closed.
const LAST_REQUESTS: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ConfigFile,
}

// This thread reloads and handles signals, the runtime's one worker accepts, and `Workers` serve.
#[tokio::main(worker_threads = 1)]
pub async fn run(args: Args) -> anyhow::Result<Outcome> {
    // First, so that an early signal does not get its default action.
    let mut stop = StopSignals::new()?;
    let hangup = signal(SignalKind::hangup())?;

    let (reloader, setup) = Reloader::load(args.file.config)?;
    for warning in &setup.warnings {
        warn!("{warning}");
    }
    // Before the node starts, so that a port in use does not make the cluster deal shares twice.
    let listeners = bind(&setup.config).await?;
    let node = Node::spawn(setup.config.clone()).await?;
    let daemon = Arc::new(Daemon::new(node, setup)?);

    let workers = Workers::start().context("cannot start the serving threads")?;
    // Each listener and connection holds a receiver until it has ended.
    let (closing, _) = watch::channel(false);
    let health = grpc::Health::new(&daemon).await;
    for (listener, protocol) in listeners {
        let daemon = Arc::clone(&daemon);
        let protocol = match protocol {
            Speaks::Http => Protocol::Http,
            Speaks::Grpc => Protocol::Grpc(grpc::Services::new(&daemon, &health)),
        };
        info!(address = %listener, "serving {protocol}");
        tokio::spawn(listener.accept(daemon, protocol, workers.clone(), closing.subscribe()));
    }
    tokio::select! {
        () = reloader.run(&daemon, hangup) => {}
        () = daemon.reservations.expire() => {}
        () = health.follow(&daemon) => {}
        () = stop.next() => {}
    }

    info!("draining");
    daemon.start_draining();
    health.report(false).await;
    let drain = async {
        tokio::time::sleep(daemon.in_force().config.serve.drain.0).await;
        closing.send_replace(true);
        if tokio::time::timeout(LAST_REQUESTS, closing.closed())
            .await
            .is_err()
        {
            warn!("closing connections whose requests have not ended");
        }
    };
    tokio::select! {
        () = drain => {}
        () = stop.next() => warn!("signalled again: leaving now"),
    }
    daemon.node.shutdown().await;
    info!("stopped");
    Ok(Outcome::Fine)
}

enum Speaks {
    Http,
    Grpc,
}

async fn bind(config: &Config) -> anyhow::Result<Vec<(Listener, Speaks)>> {
    listener::raise_descriptor_limit();
    let mut listeners = Vec::new();
    if let Some(address) = config.http_address() {
        let listener = Listener::tcp(address).await.context("[http] listen")?;
        listeners.push((listener, Speaks::Http));
    }
    if let Some(path) = &config.serve.socket {
        let listener = Listener::unix(path).await.context("[serve] socket")?;
        listeners.push((listener, Speaks::Http));
    }
    if let Some(envoy) = &config.envoy {
        let listener = Listener::tcp(envoy.listen)
            .await
            .context("[envoy] listen")?;
        listeners.push((listener, Speaks::Grpc));
    }
    Ok(listeners)
}

struct StopSignals([Signal; 2]);

impl StopSignals {
    fn new() -> std::io::Result<Self> {
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
