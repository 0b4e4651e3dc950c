//! The engine behind its lock, and the checks that wait on it.
//!
//! A check that the table can decide never comes here.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use driftgate_crdt::{Charge, Engine, Instant, Table, Ticket, Verdicts};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};

use crate::{
    clock::{self, SystemClock},
    metrics::Meters,
};

/// What a node's handles, its driver and its transport share.
pub(crate) struct Core {
    pub(crate) table: Arc<Table>,
    pub(crate) meters: Meters,
    /// Wakes the driver.
    pub(crate) work: Arc<Notify>,
    pub(crate) ready: watch::Sender<bool>,
    version: AtomicU64,
    state: Mutex<State>,
}

struct State {
    engine: Engine,
    /// A verdict is sent under the lock, so a ticket is either in here or in its channel.
    waiting: HashMap<Ticket, oneshot::Sender<Verdicts>>,
    stopped: bool,
}

impl State {
    fn hand_out(&mut self) {
        while let Some((ticket, verdicts)) = self.engine.poll_decided() {
            if let Some(waiter) = self.waiting.remove(&ticket) {
                // A `Waiter` takes its ticket out before its receiver goes.
                let _ = waiter.send(verdicts);
            }
        }
    }
}

impl Core {
    pub(crate) fn new(engine: Engine) -> Self {
        let table = engine.table().clone();
        let work = Arc::new(Notify::new());
        let waker = work.clone();
        table.wake_with(move || waker.notify_one());
        Self {
            table,
            meters: Meters::new(clock::now()),
            work,
            ready: watch::Sender::new(engine.is_ready()),
            version: AtomicU64::new(0),
            state: Mutex::new(State {
                engine,
                waiting: HashMap::new(),
                stopped: false,
            }),
        }
    }

    /// Uses the engine without waking the driver: for reads, and for the driver itself.
    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Engine, Instant) -> T) -> T {
        let mut state = self.state.lock();
        // Read under the lock, so that the engine's time never runs backwards.
        let result = action(&mut state.engine, clock::now());
        state.hand_out();
        result
    }

    /// Gives the engine an input, and has the driver send whatever comes of it.
    pub(crate) fn drive<T>(&self, action: impl FnOnce(&mut Engine, Instant) -> T) -> T {
        let result = self.with(action);
        self.work.notify_one();
        result
    }

    /// Decides reservations that the table alone could not. Cancelling this refunds them.
    pub(crate) async fn decide(
        &self,
        charges: &[Charge<'_>],
        max_wait: Option<Duration>,
    ) -> Verdicts {
        let start = clock::now();
        loop {
            let mut waiter = self.enqueue(charges, max_wait);
            // The channel closes if the node stops, and the next attempt then does not wait.
            if let Ok(verdicts) = (&mut waiter.receiver).await {
                waiter.ticket = None;
                let waited = clock::now().since(start);
                self.meters.waits.observe(waited.as_secs_f64());
                return verdicts;
            }
        }
    }

    fn enqueue<'a>(&'a self, charges: &'a [Charge<'a>], max_wait: Option<Duration>) -> Waiter<'a> {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.state.lock();
        let max_wait = state.stopped.then_some(Duration::ZERO).or(max_wait);
        let ticket = state.engine.enqueue(clock::now(), charges, max_wait);
        state.waiting.insert(ticket, sender);
        state.hand_out();
        drop(state);
        self.work.notify_one();
        Waiter {
            core: self,
            charges,
            ticket: Some(ticket),
            receiver,
        }
    }

    /// From now on no check waits, because no loan can come.
    pub(crate) fn stop(&self) {
        let State {
            engine,
            waiting,
            stopped,
        } = &mut *self.state.lock();
        *stopped = true;
        for (ticket, _) in waiting.drain() {
            engine.cancel(clock::now(), ticket);
        }
        self.ready.send_replace(false);
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.state.lock().stopped
    }

    /// Changes whenever the configuration or the credentials have.
    #[inline]
    pub(crate) fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    pub(crate) fn bump_version(&self) {
        self.version.fetch_add(1, Ordering::Release);
    }
}

/// A check in the engine's queue. Dropping it withdraws the check, or undoes it if it was too late.
struct Waiter<'a> {
    core: &'a Core,
    charges: &'a [Charge<'a>],
    ticket: Option<Ticket>,
    receiver: oneshot::Receiver<Verdicts>,
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let mut state = self.core.state.lock();
        if state.waiting.remove(&ticket).is_some() {
            state.engine.cancel(clock::now(), ticket);
        }
        state.hand_out();
        drop(state);
        self.core.work.notify_one();

        let verdicts = self.receiver.try_recv().unwrap_or_default();
        for (charge, verdict) in self.charges.iter().zip(verdicts) {
            if let Some(claim) = verdict.claim() {
                let table = &self.core.table;
                table.settle(&SystemClock, charge.policy, charge.key, claim, 0);
            }
        }
    }
}
