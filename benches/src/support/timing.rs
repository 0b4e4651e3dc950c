//! Timing a limiter in a closed loop.

use std::hint::black_box;
use std::time::{Duration, Instant};

use driftgate::Limiter;

use super::cluster::block_on;
use super::host;

/// Checks go in batches, so that the harness's clock and dynamic call cost nothing that shows.
const BATCH: usize = 1024;

/// Checks each key, and counts those that are allowed.
pub type Batch<'a> = Box<dyn Fn(&[String]) -> usize + Sync + 'a>;

pub fn batch<'a>(check: impl Fn(&String) -> bool + Sync + 'a) -> Batch<'a> {
    Box::new(move |keys| keys.iter().filter(|key| check(black_box(key))).count())
}

pub fn try_check(limiter: &Limiter) -> Batch<'_> {
    batch(|key| limiter.try_check(key).is_some_and(|one| one.is_allowed()))
}

pub fn check(limiter: &Limiter) -> Batch<'_> {
    Box::new(|keys| {
        block_on(async {
            let mut allowed = 0;
            for key in keys {
                allowed += usize::from(limiter.check(black_box(key)).await.is_allowed());
            }
            allowed
        })
    })
}

/// When a run ends.
#[derive(Clone, Copy)]
pub enum Until {
    Elapsed(Duration),
    EachKeyOnce,
}

/// What a run took, in nanoseconds for each check.
#[derive(Clone, Copy)]
pub struct Sample {
    /// Elapsed time, over the checks of all threads.
    pub wall: f64,
    /// The CPU time of the calling threads.
    pub callers: f64,
    /// The CPU time of the whole process.
    pub cpu: f64,
    /// The fraction that was allowed.
    pub allowed: f64,
}

impl Sample {
    pub fn median(samples: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> f64| median(samples.iter().map(figure));
        Self {
            wall: of(|sample| sample.wall),
            callers: of(|sample| sample.callers),
            cpu: of(|sample| sample.cpu),
            allowed: of(|sample| sample.allowed),
        }
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Runs `batch` on `threads` threads, each with its own part of `keys`. The CPU time includes
/// what `afterwards` waits for.
pub fn measure(
    batch: &Batch,
    keys: &[String],
    threads: usize,
    until: Until,
    afterwards: impl FnOnce(),
) -> Sample {
    let (start, cpu) = (Instant::now(), host::own_cpu());
    let work = |part: &[String]| {
        let (mut checks, mut allowed) = (0, 0);
        for keys in part.chunks(BATCH).cycle() {
            allowed += batch(keys);
            checks += keys.len();
            match until {
                Until::Elapsed(time) if start.elapsed() >= time => break,
                Until::EachKeyOnce if checks == part.len() => break,
                _ => {}
            }
        }
        (checks, allowed, host::thread_cpu())
    };
    let parts: Vec<_> = std::thread::scope(|scope| {
        let parts = keys.chunks(keys.len().div_ceil(threads));
        let running: Vec<_> = parts.map(|part| scope.spawn(|| work(part))).collect();
        running.into_iter().map(|one| one.join().unwrap()).collect()
    });
    let wall = start.elapsed();
    afterwards();
    let checks = parts.iter().map(|part| part.0).sum::<usize>() as f64;
    let each = |time: Duration| time.as_nanos() as f64 / checks;
    Sample {
        wall: each(wall),
        callers: each(parts.iter().map(|part| part.2).sum()),
        cpu: each(host::own_cpu() - cpu),
        allowed: parts.iter().map(|part| part.1).sum::<usize>() as f64 / checks,
    }
}

/// The median of the times that `work` takes.
pub fn time_of<T>(rounds: usize, mut work: impl FnMut() -> T) -> Duration {
    let once = |_| {
        let start = Instant::now();
        let _kept = black_box(work());
        start.elapsed().as_secs_f64()
    };
    Duration::from_secs_f64(median((0..rounds).map(once)))
}
