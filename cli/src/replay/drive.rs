//! Sends requests on time, whether or not earlier ones have been answered, and records replies.

use std::ops::ControlFlow;
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;

use super::pace::shortest_cycle;
use super::workload::Workload;

const PROGRESS_EVERY: Duration = Duration::from_millis(20);
/// Each takes a connection to a running node, and 1024 descriptors is a common limit.
const MOST_IN_FLIGHT: usize = 512;

/// Nodes that decide requests.
pub trait Fleet {
    /// Puts the workload's request `index` to its node.
    fn check(&self, workload: &Workload, index: usize) -> Check;

    /// Each node's metrics in the text format, if all of them give any.
    async fn metrics(&self) -> Option<Vec<String>>;
}

pub enum Check {
    Decided(Answer),
    Pending(BoxFuture<'static, anyhow::Result<Answer>>),
}

#[derive(Clone, Copy)]
pub struct Answer {
    pub allowed: bool,
    /// What the node's view had left under the first policy.
    pub remaining: Option<u64>,
}

/// One request. It was decided at some time from `sent` to `replied`.
#[derive(Clone, Copy)]
pub struct Record {
    pub sent: Duration,
    pub replied: Duration,
    pub answer: Option<Answer>,
    pub pending: bool,
}

pub struct Run {
    /// The Unix time at the start.
    pub epoch: Duration,
    /// The workload's first requests, or all of them.
    pub records: Vec<Record>,
    /// Why the first request that got no answer got none.
    pub first_failure: Option<String>,
}

pub struct Progress {
    pub sent: usize,
    /// How far the schedule has got.
    pub position: Duration,
}

type Reply = (usize, Duration, anyhow::Result<Answer>);

/// Blocks the calling thread, whose sleeps are far finer than the runtime's timers.
pub fn drive(
    runtime: &Handle,
    fleet: &impl Fleet,
    workload: &Workload,
    times: &[u64],
    mut progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Run {
    let (reply_to, replies) = mpsc::channel::<Reply>();
    let records = Vec::with_capacity(times.len());
    let (start, epoch) = (
        Instant::now(),
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
    );
    let mut run = Run {
        epoch,
        records,
        first_failure: None,
    };
    let (mut slip, mut next_progress, mut in_flight) = (Duration::ZERO, Duration::ZERO, 0);
    let mut previous = None;
    // After a stall that is long for these policies, the rest of the schedule moves back. Catching
    // up would send at once what the trace spreads out, and cause refusals of its own.
    let most_lateness = (shortest_cycle(workload) / 20).max(Duration::from_millis(2));

    while let Some(&time) = times.get(run.records.len()) {
        let (index, now) = (run.records.len(), start.elapsed());
        let due = Duration::from_nanos(time) + slip;
        if now >= next_progress {
            next_progress = now + PROGRESS_EVERY;
            if progress(Progress {
                sent: index,
                position: now.min(due) - slip,
            })
            .is_break()
            {
                break;
            }
        } else if in_flight == MOST_IN_FLIGHT {
            run.answer(replies.recv().expect("this thread holds a sender"));
            in_flight -= 1;
        } else if now < due {
            std::thread::sleep(due.min(next_progress) - now);
        } else {
            if previous.replace(time) != Some(time) {
                slip += (now - due).saturating_sub(most_lateness);
            }
            let (answer, pending) = match fleet.check(workload, index) {
                Check::Decided(answer) => (Some(answer), false),
                Check::Pending(answer) => {
                    let reply_to = reply_to.clone();
                    runtime.spawn(async move {
                        let answer = answer.await;
                        reply_to.send((index, start.elapsed(), answer))
                    });
                    in_flight += 1;
                    (None, true)
                }
            };
            run.records.push(Record {
                sent: now,
                replied: start.elapsed(),
                answer,
                pending,
            });
        }
    }
    drop(reply_to);
    for reply in replies {
        run.answer(reply);
    }
    run
}

impl Run {
    fn answer(&mut self, (index, replied, answer): Reply) {
        self.records[index].replied = replied;
        match answer {
            Ok(answer) => self.records[index].answer = Some(answer),
            Err(failure) => drop(
                self.first_failure
                    .get_or_insert_with(|| format!("{failure:#}")),
            ),
        }
    }

    pub fn length(&self) -> Duration {
        self.records
            .iter()
            .map(|record| record.replied)
            .max()
            .unwrap_or_default()
    }
}
