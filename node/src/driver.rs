//! The node's own thread, which gives the engine its time and carries its frames.

use std::{
    net::SocketAddr,
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use driftgate_crdt::{Engine, Instant, Policies, Setup, Transmit};
use tokio::{
    runtime::Handle,
    sync::{oneshot, watch},
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    Config, Error, clock,
    core::Core,
    events,
    net::{Binding, Net},
    state::StateFile,
    trim::Trimmer,
};

/// The name of a node that has neither a name nor an address.
const LONE_NAME: &str = "local";

/// The longest that the driver sleeps. Its timers stand still while the machine is suspended.
const LONGEST_SLEEP: Duration = Duration::from_millis(500);

/// What a node's handles use of what the driver runs.
#[derive(Clone)]
pub(crate) struct Parts {
    pub(crate) name: String,
    pub(crate) address: Option<SocketAddr>,
    pub(crate) started: Instant,
    pub(crate) core: Arc<Core>,
    pub(crate) runtime: Handle,
    /// Weak, so that the port is free once the thread has ended.
    pub(crate) net: Weak<Net>,
    pub(crate) state_file: Weak<StateFile>,
}

/// The driver's thread. Dropping this stops it.
pub(crate) struct Running {
    pub(crate) parts: Parts,
    stop: watch::Sender<bool>,
    /// Never sent on: it closes when the thread ends, for whatever reason.
    alive: watch::Receiver<()>,
}

impl Running {
    pub(crate) fn stop(&self) {
        self.stop.send_replace(true);
    }

    pub(crate) async fn stopped(&self) {
        let _ = self.alive.clone().changed().await;
    }
}

pub(crate) async fn spawn(config: Arc<Config>, policies: Policies) -> Result<Running, Error> {
    let (started, outcome) = oneshot::channel();
    let (stop, mut stop_wanted) = watch::channel(false);
    let (alive_until_dropped, alive) = watch::channel(());
    let thread = move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("driftgate-io")
            .build();
        let runtime = match runtime {
            Ok(runtime) => runtime,
            Err(error) => return drop(started.send(Err(Error::Thread(error)))),
        };
        runtime.block_on(async {
            match Driver::start(&config, policies).await {
                Ok(driver) => {
                    drop(config);
                    let _ = started.send(Ok(driver.parts.clone()));
                    driver.run(&mut stop_wanted).await;
                }
                Err(error) => drop(started.send(Err(error))),
            }
        });
        // A DNS lookup that hangs must not hold the shutdown up.
        runtime.shutdown_background();
        drop(alive_until_dropped);
    };
    let builder = std::thread::Builder::new().name("driftgate".to_owned());
    builder.spawn(thread).map_err(Error::Thread)?;
    let panicked = |_| Error::Thread(std::io::Error::other("it panicked"));
    let parts = outcome.await.map_err(panicked)??;
    Ok(Running { parts, stop, alive })
}

/// The table's hash is keyed by this, so that clients cannot choose keys that collide.
fn unguessable_seed() -> u64 {
    let mut bytes = [0; 8];
    aws_lc_rs::rand::fill(&mut bytes).expect("the operating system has randomness");
    u64::from_le_bytes(bytes)
}

struct Driver {
    parts: Parts,
    net: Option<Arc<Net>>,
    state_file: Option<Arc<StateFile>>,
    drift_window: Duration,
}

impl Driver {
    async fn start(config: &Config, policies: Policies) -> Result<Self, Error> {
        let binding = match &config.cluster {
            Some(cluster) => Some(Binding::open(cluster).await?),
            None => None,
        };
        let address = binding.as_ref().map(|binding| binding.address);
        let name = config.node.name.clone();
        let name = name.unwrap_or_else(|| address.map_or(LONE_NAME.into(), |a| a.to_string()));
        let region = config.cluster.clone().unwrap_or_default().region;
        let settings = config.settings();
        let drift_window = settings.drift_window;

        clock::calibrate();
        let (started, unix_time) = (clock::now(), clock::unix_time());
        let incarnation = unix_time.as_millis() as u64;
        let setup = Setup {
            name: name.clone(),
            region: region.clone(),
            incarnation,
            seed: unguessable_seed(),
            settings,
            policies,
            clustered: binding.is_some(),
            sharded: true,
            unix_time,
        };
        let core = Arc::new(Core::new(Engine::new(setup, started)));

        let state_file = config.node.state_file.as_deref();
        let state_file = state_file.map(|path| StateFile::open(path, core.clone()));
        let state_file = state_file.transpose()?.map(Arc::new);
        let net = match binding {
            Some(binding) => {
                info!(name, region, address = %binding.address, "listening for peers");
                Some(Net::start(binding, core.clone(), name.clone(), incarnation).await?)
            }
            None => None,
        };
        let parts = Parts {
            name,
            address,
            started,
            core,
            runtime: Handle::current(),
            net: net.as_ref().map_or_else(Weak::new, Arc::downgrade),
            state_file: state_file.as_ref().map_or_else(Weak::new, Arc::downgrade),
        };
        Ok(Self {
            parts,
            net,
            state_file,
            drift_window,
        })
    }

    async fn run(self, stop: &mut watch::Receiver<bool>) {
        let core = &self.parts.core;
        if let Some(state_file) = &self.state_file {
            tokio::spawn(state_file.clone().keep_saved());
        }
        let is_ready = |engine: &Engine| {
            let ready = engine.is_ready();
            core.ready
                .send_if_modified(|known| std::mem::replace(known, ready) != ready);
            false
        };
        tokio::select! {
            () = self.drive_until(is_ready) => {}
            _ = stop.wait_for(|stop| *stop) => {}
        }

        core.ready.send_replace(false);
        if let Some(net) = &self.net {
            core.with(|engine, now| engine.leave(now));
            // By then every loan has ended, answered or not.
            let patience = self.drift_window * 2 + Duration::from_secs(1);
            match timeout(patience, self.drive_until(Engine::has_left)).await {
                Ok(()) => info!("left the cluster"),
                Err(_) => warn!("left the cluster without hearing from every peer"),
            }
            net.close().await;
        }
        core.stop();
        if let Some(state_file) = &self.state_file {
            state_file.close();
        }
    }

    async fn drive_until(&self, done: impl Fn(&Engine) -> bool) {
        let core = &self.parts.core;
        let mut outbox: Vec<Transmit> = Vec::new();
        let mut news = Vec::new();
        let mut timer = pin!(sleep(Duration::ZERO));
        let mut armed = Instant::ZERO;
        let mut chores_due = Instant::ZERO;
        let mut trimmer = Trimmer::default();
        loop {
            let chores_were_due = chores_due;
            let (now, due, done) = core.with(|engine, now| {
                if now >= chores_due {
                    clock::calibrate();
                    engine.set_unix_time(now, clock::unix_time());
                    let tasks = self.parts.runtime.metrics().num_alive_tasks();
                    core.meters.driven(now, tasks);
                    chores_due = now + LONGEST_SLEEP;
                }
                engine.advance(now);
                outbox.extend(std::iter::from_fn(|| engine.poll_transmit()));
                news.extend(std::iter::from_fn(|| engine.poll_event()));
                (now, engine.next_wake().min(chores_due), done(engine))
            });
            let sent = !outbox.is_empty();
            if let Some(net) = &self.net {
                outbox.drain(..).for_each(|frame| net.transmit(frame));
            }
            news.drain(..).for_each(events::log);
            if done {
                return;
            }
            if now >= chores_were_due {
                trimmer.follow(core.table.key_count(), now);
            }
            // Let QUIC send and receive, however much work the engine still has.
            if sent || due <= now {
                tokio::task::yield_now().await;
            }
            if due <= now {
                continue;
            }
            if due != armed || timer.is_elapsed() {
                armed = due;
                let wait = due.since(clock::now());
                timer.as_mut().reset(tokio::time::Instant::now() + wait);
            }
            tokio::select! {
                () = timer.as_mut() => {}
                () = core.work.notified() => tokio::task::consume_budget().await,
            }
        }
    }
}

/// Also after a panic, no check may be left waiting.
impl Drop for Driver {
    fn drop(&mut self) {
        self.parts.core.stop();
    }
}
