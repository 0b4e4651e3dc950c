//! Fetching a peer's view, page by page: on joining, and after its deltas were lost for good.

use std::collections::VecDeque;
use std::time::Duration;

use hashbrown::HashMap;

use super::Engine;
use crate::ids::{NodeId, Run};
use crate::peers::Haste;
use crate::table::Cursor;
use crate::time::Instant;
use crate::wire::{Fetch, KeyState, Message, Millis, Page};

/// About how many bytes make a page, and how many steps of a walk may look for them.
const PAGE_BYTES: usize = 192 << 10;
const STEPS_PER_PAGE: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Job {
    /// Everything, from the nearest peer that has it.
    Whole,
    /// Everything that one peer knows: it was running apart from this node.
    Stranger(NodeId),
    /// What one peer saw change while its deltas were lost.
    Gap(NodeId),
}

struct Running {
    job: Job,
    from: NodeId,
    run: Run,
    fetch: Fetch,
    started: Instant,
    resend_at: Instant,
}

#[derive(Default)]
pub(super) struct Sync {
    jobs: VecDeque<Job>,
    running: Option<Running>,
    last_serial: u32,
    /// The node has fetched a whole view, or has begun to serve without one.
    pub(super) has_view: bool,
}

impl Sync {
    pub(super) fn next_wake(&self) -> Instant {
        match &self.running {
            Some(running) => running.resend_at,
            None if self.jobs.is_empty() => Instant::MAX,
            None => Instant::ZERO,
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.running.is_some() || !self.jobs.is_empty()
    }

    fn add(&mut self, job: Job) {
        if !self.jobs.contains(&job) {
            self.jobs.push_back(job);
        }
    }
}

impl Engine {
    pub(super) fn fetch_whole_view(&mut self) {
        self.sync.add(Job::Whole);
    }

    pub(super) fn fetch_view_of_stranger(&mut self, node: NodeId) {
        self.sync.add(Job::Stranger(node));
    }

    pub(super) fn catch_up_from(&mut self, node: NodeId) {
        self.sync.add(Job::Gap(node));
    }

    pub(super) fn tend_sync(&mut self) {
        let (now, window) = (self.now, self.settings.drift_window);
        if let Some(running) = self
            .sync
            .running
            .take_if(|running| running.resend_at <= now)
        {
            let link = self.peers.get(running.from);
            if link.is_some_and(|link| link.run == running.run && link.is_up(now, window)) {
                self.send_fetch(running);
            } else if running.job == Job::Whole {
                self.sync.add(Job::Whole);
            }
        }
        while self.sync.running.is_none()
            && let Some(job) = self.sync.jobs.pop_front()
        {
            let source = match job {
                Job::Whole => self.peers.up(now).min_by_key(|(_, link)| {
                    (
                        !link.hello.is_some_and(|hello| hello.has_view),
                        link.round_trip().unwrap_or(Duration::MAX),
                    )
                }),
                Job::Stranger(node) | Job::Gap(node) => {
                    self.peers.get(node).map(|link| (node, link))
                }
            };
            let Some((from, link)) = source else { continue };
            // The peer keeps its counters for a while after a gap, so it is fetched soon.
            let within = matches!(job, Job::Gap(_))
                .then(|| Millis::of(link.gap + window * 10))
                .filter(|within| within.duration() < Duration::from_secs(86_400));
            let fetch = Fetch {
                serial: 0,
                cursor: Cursor::START,
                within,
            };
            self.turn_page(Running {
                job,
                from,
                run: link.run,
                fetch,
                started: now,
                resend_at: now,
            });
        }
    }

    fn turn_page(&mut self, mut running: Running) {
        self.sync.last_serial = self.sync.last_serial.wrapping_add(1);
        running.fetch.serial = self.sync.last_serial;
        self.send_fetch(running);
    }

    fn send_fetch(&mut self, mut running: Running) {
        let patience = self
            .peers
            .get(running.from)
            .map_or(Duration::ZERO, |link| link.patience());
        running.resend_at = self.now + patience * 2 + self.settings.drift_window / 4;
        // A large table takes many seconds, and its last page must look as far back as its first.
        let taken = self.now.since(running.started);
        let fetch = Fetch {
            within: (running.fetch.within).map(|within| Millis::of(within.duration() + taken)),
            ..running.fetch
        };
        self.peers
            .send(running.from, Message::Fetch(fetch), Haste::Now);
        self.sync.running = Some(running);
    }

    pub(super) fn take_fetch(&mut self, from: NodeId, fetch: Fetch) {
        let mut runs = vec![(self.peers.own, self.peers.incarnation)];
        let mut positions: HashMap<Run, u16> = HashMap::from_iter([(Run::OWN, 0)]);
        for (node, link) in self.peers.iter() {
            if let Some(incarnation) = link.incarnation.or(link.rumoured) {
                positions.insert(link.run, runs.len() as u16);
                runs.push((node, incarnation));
            }
        }
        let (mut keys, mut bytes, mut next) = (Vec::new(), 0, Some(fetch.cursor));
        for _ in 0..STEPS_PER_PAGE {
            let Some(cursor) = next.filter(|_| bytes < PAGE_BYTES) else {
                break;
            };
            next = self.table.walk(self.now, cursor, |bucket| {
                let changed = fetch
                    .within
                    .is_none_or(|within| bucket.idle_for() <= within.duration());
                let level = changed.then(|| bucket.level(true)).flatten();
                if let Some((level, policy)) = level.zip(self.sharing.tag(bucket.policy())) {
                    // A dead run's slot is retired here: its spends live on in the level.
                    let slots = bucket
                        .slots()
                        .filter_map(|slot| Some((*positions.get(&slot.run)?, slot.totals)));
                    let state = KeyState {
                        policy,
                        key: bucket.key().clone(),
                        level,
                        slots: slots.collect(),
                    };
                    bytes +=
                        state.key.len() + 24 + 16 * (state.slots.len() + state.level.returns.len());
                    keys.push(state);
                }
                bytes < 2 * PAGE_BYTES
            });
        }
        if keys.iter().all(|state| state.slots.is_empty()) {
            runs.clear();
        }
        self.peers.send(
            from,
            Message::Page(Page {
                serial: fetch.serial,
                runs,
                keys,
                next,
            }),
            Haste::Now,
        );
    }

    pub(super) fn take_page(&mut self, from: NodeId, page: Page, delay: Duration) {
        let awaited =
            |running: &mut Running| (running.from, running.fetch.serial) == (from, page.serial);
        let Some(mut running) = self.sync.running.take_if(awaited) else {
            return;
        };
        let run_of = |&(node, incarnation): &_| self.peers.run_of(node, incarnation, self.now);
        let runs: Vec<Option<Run>> = page.runs.iter().map(run_of).collect();
        // A whole view is as good as this node's own; only after a split are the two added.
        let gap = match running.job {
            Job::Whole => None,
            Job::Stranger(_) => Some(self.now.since(self.membership.started)),
            Job::Gap(_) => running.fetch.within.map(Millis::duration),
        };
        for state in &page.keys {
            let Some(policy) = self.sharing.id(state.policy) else {
                continue;
            };
            let slots = state
                .slots
                .iter()
                .filter_map(|&(at, totals)| Some(((*runs.get(usize::from(at))?)?, totals)));
            self.table.with_key(self.now, policy, &state.key, |bucket| {
                bucket.merge_level(&state.level, slots, delay, gap)
            });
        }
        if let Some(cursor) = page.next {
            running.fetch.cursor = cursor;
            return self.turn_page(running);
        }
        if running.job == Job::Whole {
            self.sync.has_view = true;
            self.membership.review_by(self.now);
        }
        if let Some(link) = self
            .peers
            .get_mut(from)
            .filter(|_| !self.sync.jobs.contains(&Job::Gap(from)))
        {
            link.gap = Duration::ZERO;
        }
    }
}
