//! Turns a scenario's traffic into one stream of arrivals, without storing any.

mod stream;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::time::Duration;

use compact_str::CompactString;
use rand::RngExt;
use rand_distr::Exp1;
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub(crate) use self::stream::Stream;
use self::stream::{KeyChoice, Source};
use crate::check::Nanos;
use crate::random::{Rng, rng};
use crate::scenario::{Arrivals, Route};

/// A request, as a client sends it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arrival {
    /// When it arrives.
    pub time: Duration,
    /// Which of the scenario's `[[traffic]]` tables it comes from.
    pub traffic: usize,
    /// The node that it is meant for, which may be down.
    pub node: usize,
    /// Its key.
    pub key: CompactString,
    /// Its cost.
    pub cost: u64,
}

/// The arrivals of several streams in order of time, and of the streams where times are equal.
pub(crate) struct Merged<'a> {
    generators: Vec<Generator<'a>>,
    next: BinaryHeap<Reverse<(Nanos, usize)>>,
}

impl<'a> Merged<'a> {
    pub fn new(streams: &'a [Stream], seed: u64) -> Self {
        let mut generators: Vec<_> = (streams.iter().enumerate())
            .map(|(index, stream)| Generator {
                stream,
                seed,
                rng: rng(seed, "traffic", index),
                made: 0,
                progress: 0.0,
            })
            .collect();
        let next = (generators.iter_mut().enumerate())
            .filter_map(|(index, generator)| Some(Reverse((generator.next_time()?, index))))
            .collect();
        Self { generators, next }
    }
}

impl Iterator for Merged<'_> {
    type Item = Arrival;

    fn next(&mut self) -> Option<Arrival> {
        let mut first = self.next.peek_mut()?;
        let Reverse((time, index)) = *first;
        let generator = &mut self.generators[index];
        let arrival = generator.make(time, index);
        match generator.next_time() {
            Some(next) => first.0.0 = next.max(time),
            None => drop(PeekMut::pop(first)),
        }
        Some(arrival)
    }
}

struct Generator<'a> {
    stream: &'a Stream,
    seed: u64,
    rng: Rng,
    made: u64,
    /// The number of requests that the rate should have made by the latest one.
    progress: f64,
}

impl Generator<'_> {
    fn next_time(&mut self) -> Option<Nanos> {
        let during = self.stream.during;
        let offset = match self.stream.source {
            Source::Trace(ref trace, _) => trace.requests().get(self.made as usize)?.time,
            Source::Burst { size, .. } if self.made < size => 0,
            Source::Burst { size, every } => every?.checked_mul(self.made / size)?,
            Source::Rate {
                first,
                last,
                arrivals,
            } => {
                self.progress = match arrivals {
                    Arrivals::Even => self.made as f64,
                    Arrivals::Poisson => self.progress + self.rng.sample::<f64, _>(Exp1),
                };
                let nanos = if first == last {
                    self.progress * 1e9 / first
                } else {
                    // The root of first × t + slope × t² / 2 = progress.
                    let slope = (last - first) * 1e9 / (during.until - during.from) as f64;
                    ((first * first + 2.0 * slope * self.progress).sqrt() - first) / slope * 1e9
                };
                nanos.is_finite().then(|| nanos.ceil() as Nanos)?
            }
        };
        Some(during.from.saturating_add(offset)).filter(|time| *time < during.until)
    }

    fn make(&mut self, time: Nanos, traffic: usize) -> Arrival {
        let stream = self.stream;
        let (key, cost, named) = match &stream.source {
            Source::Trace(trace, nodes) => {
                let request = trace.requests()[self.made as usize];
                let named = request.node.map(|node| &nodes[usize::from(node)]);
                (
                    (*trace.keys()[request.key as usize]).into(),
                    request.cost,
                    named,
                )
            }
            _ => {
                let key = match &stream.keys {
                    KeyChoice::One => stream.key.clone(),
                    KeyChoice::Even(keys) => stream.numbered_key(self.rng.random_range(0..*keys)),
                    KeyChoice::Zipf(zipf) => stream.numbered_key(self.rng.sample(zipf) as u64 - 1),
                };
                let cost = match (*stream.cost.start(), *stream.cost.end()) {
                    (least, most) if least == most => least,
                    (least, most) => self.rng.random_range(least..=most),
                };
                (key, cost, None)
            }
        };
        let node = match named {
            Some(nodes) => self.rng.random_range(nodes.clone()),
            None => self.route(time, &key),
        };
        self.made += 1;
        Arrival {
            time: Duration::from_nanos(time),
            traffic,
            node,
            key,
            cost,
        }
    }

    fn route(&mut self, time: Nanos, key: &str) -> usize {
        fn pick<T>(from: &[T], number: u64) -> &T {
            &from[(number % from.len() as u64) as usize]
        }
        let Stream { nodes, regions, .. } = self.stream;
        let hash = || xxh3_64_with_seed(key.as_bytes(), self.seed);
        *match self.stream.route {
            Route::Even => pick(nodes, self.made),
            Route::Random => pick(nodes, self.rng.random()),
            Route::Sticky => pick(nodes, hash()),
            Route::Region => pick(pick::<Vec<_>>(regions, hash()), self.rng.random()),
            Route::Moving => {
                let moves = (time - self.stream.during.from) / self.stream.move_every;
                pick(pick::<Vec<_>>(regions, moves), moves / regions.len() as u64)
            }
        }
    }
}
