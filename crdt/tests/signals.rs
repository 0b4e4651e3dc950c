//! The request path's signals to the engine, under the interleavings and reorderings of up to four
//! preemptions. The module under test is the real one, on loom's lock and atomic.

#[path = "../src/table/signals.rs"]
mod signals;

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Release};

use entry::Mark;
use loom::sync::atomic::AtomicBool;
use signals::Signals;

mod entry {
    #[derive(Clone, Copy)]
    pub enum Mark {
        Low,
    }

    impl Mark {
        pub const ALL: [Self; 1] = [Self::Low];
    }
}

#[derive(Default)]
struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

/// Three checks on two threads leave work while the engine takes `turn`, and then it has one more.
/// Each turn is given the permit that a wake leaves, and the engine's work.
fn every_shard_is_taken_once(turn: fn(&AtomicBool, &mut dyn FnMut())) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(4);
    model.check(move || {
        let (signals, permit) = (Arc::new(Signals::new(3)), Arc::new(AtomicBool::new(false)));
        let woken = permit.clone();
        signals.wake_with(Box::new(move || _ = woken.swap(true, Release)));
        let checks = [0..2, 2..3].map(|shards| {
            let signals = signals.clone();
            loom::thread::spawn(move || shards.for_each(|shard| signals.raise(Mark::Low, shard)))
        });

        let mut taken = Vec::new();
        let mut work = || {
            if signals.is_raised(Mark::Low) {
                signals.take(Mark::Low, &mut taken);
            }
        };
        turn(&permit, &mut work);
        checks.into_iter().for_each(|check| check.join().unwrap());
        turn(&permit, &mut work);

        taken.sort_unstable();
        assert_eq!(taken, [0, 1, 2], "a wake was lost");
    });
}

#[test]
fn no_work_is_left_without_a_wake() {
    every_shard_is_taken_once(|permit, work| {
        if permit.swap(false, AcqRel) {
            work();
        }
    });
}

#[test]
#[should_panic = "a wake was lost"]
fn the_model_catches_an_engine_that_gives_up_its_permit_after_the_work() {
    every_shard_is_taken_once(|permit, work| {
        if permit.fetch_or(false, AcqRel) {
            work();
            permit.swap(false, AcqRel);
        }
    });
}
