//! The threads that serve connections.
//!
//! Each runs an event loop of its own, and a connection stays on one. A check takes less time than
//! waking another thread does, so work stealing would only add wake-ups, and on HTTP/2 contention
//! for the connection's lock.

use std::io;
use std::thread;

use tokio::runtime::{Builder, Handle};

#[derive(Clone)]
pub struct Workers(Vec<Handle>);

impl Workers {
    /// One for each core that the process may use. They last as long as it does.
    pub fn start() -> io::Result<Self> {
        let start_one = |_| {
            let runtime = Builder::new_current_thread()
                .enable_all()
                .max_blocking_threads(1)
                .build()?;
            let handle = runtime.handle().clone();
            thread::Builder::new()
                .name("driftgate-serve".to_owned())
                .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
            Ok(handle)
        };
        let cores = thread::available_parallelism().map_or(1, usize::from);
        (0..cores)
            .map(start_one)
            .collect::<io::Result<_>>()
            .map(Self)
    }

    pub fn least_busy(&self) -> &Handle {
        let least = self
            .0
            .iter()
            .min_by_key(|worker| worker.metrics().num_alive_tasks());
        least.expect("there is at least one worker")
    }
}
