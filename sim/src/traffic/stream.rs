//! A `[[traffic]]` table, checked against the rest of the scenario.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use driftgate_crdt::{Algorithm, MAX_KEY_LEN, MAX_TOKENS, Policy};
use rand_distr::Zipf;

use crate::check::{Nanos, nanos};
use crate::faults::During;
use crate::fleet::Fleet;
use crate::scenario::{Arrivals, Load, Place, Retry, Route, ScenarioError, Traffic};
use crate::trace::Trace;

/// The most requests that one stream generates.
const MAX_REQUESTS: f64 = 1e10;

#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// With the nodes that each of the trace's node names stands for.
    Trace(Arc<Trace>, Vec<Range<usize>>),
    /// Requests a second, at the start and at the end.
    Rate {
        first: f64,
        last: f64,
        arrivals: Arrivals,
    },
    Burst {
        size: u64,
        every: Option<Nanos>,
    },
}

#[derive(Clone, Debug)]
pub(crate) enum KeyChoice {
    One,
    Even(u64),
    Zipf(Zipf<f64>),
}

/// A further charge: its policy, and its key and cost where those are not the request's.
pub(crate) type Extra = (usize, Option<String>, Option<u64>);

#[derive(Clone, Debug)]
pub(crate) struct Stream {
    pub policy: usize,
    pub also: Vec<Extra>,
    pub source: Source,
    pub during: During,
    pub key: CompactString,
    pub keys: KeyChoice,
    pub cost: RangeInclusive<u64>,
    pub hold: Duration,
    pub nodes: Vec<usize>,
    /// The same nodes, by region.
    pub regions: Vec<Vec<usize>>,
    pub route: Route,
    pub move_every: Nanos,
    pub retry: Retry,
    pub attempts: u32,
}

impl Stream {
    pub fn new(
        traffic: &Traffic,
        place: Place,
        fleet: &Fleet,
        policies: &[Policy],
        end: Nanos,
    ) -> Result<Self, ScenarioError> {
        check_keys(traffic, place)?;
        let policy = find_policy(traffic.policy.as_deref(), policies, place.key("policy"))?;
        let mut also = Vec::new();
        for extra in &traffic.also {
            let policy = find_policy(Some(&extra.policy), policies, place.key("also"))?;
            also.push((policy, extra.key.clone(), extra.cost));
        }
        let mut charged = also.iter().map(|extra| extra.0).chain([policy]);
        place.require(
            traffic.hold.is_some()
                || !charged
                    .any(|policy| policies[policy].quota().algorithm() == Algorithm::Concurrency),
            "a concurrency limit needs `hold`, how long a request takes, as in hold = \"200ms\"",
        )?;
        let hold = traffic.hold.map_or(Duration::MAX, |hold| hold.0);
        (place.key("hold")).require(!hold.is_zero(), "must be longer than 0")?;

        let least = traffic.cost.unwrap_or(1);
        let cost = least..=traffic.max_cost.unwrap_or(least);
        (place.key("cost")).require(
            least <= MAX_TOKENS,
            format_args!("must be at most {MAX_TOKENS}"),
        )?;
        (place.key("max_cost")).require(
            (least..=MAX_TOKENS).contains(cost.end()),
            format_args!("must be from `cost` to {MAX_TOKENS}"),
        )?;
        let key = traffic.key.as_deref().unwrap_or("client");
        (place.key("key")).require(key.len() <= MAX_KEY_LEN - 20, "is too long for a key")?;

        let (from, until) = (
            nanos(traffic.at.0),
            traffic.until.map(|until| nanos(until.0)),
        );
        (place.key("until")).require(
            until.is_none_or(|until| from < until),
            "must be later than `at`",
        )?;
        (place.key("at")).require(from <= end, "is after the scenario's `duration`")?;
        // A rate stops short of the end; a trace or a lone burst may fall on it.
        let end = end + Nanos::from(traffic.rate.is_none() && traffic.every.is_none());
        let during = During {
            from,
            until: until.map_or(end, |until| until.min(end)),
        };

        let nodes = fleet.select(&traffic.nodes, place.key("nodes"))?;
        let region = |node: &usize| fleet.nodes[*node].region;
        let regions = nodes
            .chunk_by(|a, b| region(a) == region(b))
            .map(<[_]>::to_vec)
            .collect();
        let move_every = nanos(
            traffic
                .move_every
                .map_or(Duration::from_secs(2), |span| span.0),
        );
        (place.key("move_every")).require(move_every > 0, "must be longer than 0")?;
        let attempts = traffic.attempts.unwrap_or(5);
        (place.key("attempts"))
            .require((1..=1000).contains(&attempts), "must be from 1 to 1000")?;

        let per_second = |load| {
            let quota = policies[policy].quota();
            let tokens = match quota.algorithm() {
                Algorithm::Concurrency => quota.burst() as f64 / hold.as_secs_f64(),
                _ => quota.limit().per_second(),
            };
            match load {
                Load::Requests(rate) => rate.per_second(),
                Load::OfLimit(share) => {
                    share.fraction() * tokens * 2.0 / (least + cost.end()).max(1) as f64
                }
            }
        };
        let stream = Self {
            source: source(traffic, place, fleet, per_second)?,
            keys: key_choice(traffic, place)?,
            key: key.into(),
            route: traffic.route,
            retry: traffic.retry,
            policy,
            also,
            during,
            cost,
            hold,
            nodes,
            regions,
            move_every,
            attempts,
        };
        let count = stream.expected_requests();
        place.require(
            count <= MAX_REQUESTS,
            format_args!("makes {count:.0} requests; the most is {MAX_REQUESTS}"),
        )?;
        Ok(stream)
    }

    /// About how many first attempts it makes.
    pub fn expected_requests(&self) -> f64 {
        let length = self.during.until - self.during.from;
        match &self.source {
            Source::Trace(trace, _) => trace.requests().len() as f64,
            Source::Rate { first, last, .. } => (first + last) / 2.0 * length as f64 / 1e9,
            Source::Burst { size, every } => {
                *size as f64 * every.map_or(1, |every| length.div_ceil(every)) as f64
            }
        }
    }

    /// The key that it asks for most, and about how often.
    pub fn busiest_key(&self) -> (CompactString, f64) {
        let all = self.expected_requests();
        match (&self.source, &self.keys) {
            (Source::Trace(trace, _), _) => {
                let mut counts = vec![0_u64; trace.keys().len()];
                (trace.requests().iter()).for_each(|request| counts[request.key as usize] += 1);
                let top = counts.iter().zip(trace.keys()).max();
                top.map_or_else(Default::default, |(count, key)| {
                    ((**key).into(), *count as f64)
                })
            }
            (_, KeyChoice::One) => (self.key.clone(), all),
            (_, KeyChoice::Even(keys)) => (self.numbered_key(0), all / *keys as f64),
            // The first of a few thousand keys gets about a tenth at an exponent of 1.
            (_, KeyChoice::Zipf(_)) => (self.numbered_key(0), all / 10.0),
        }
    }

    pub fn numbered_key(&self, number: u64) -> CompactString {
        let mut key = self.key.clone();
        key.push('-');
        key.push_str(itoa::Buffer::new().format(number));
        key
    }
}

fn find_policy(
    name: Option<&str>,
    policies: &[Policy],
    place: Place,
) -> Result<usize, ScenarioError> {
    let found = match name {
        Some(name) => policies.iter().position(|policy| policy.name() == name),
        None => (policies.len() == 1).then_some(0),
    };
    found.ok_or_else(|| {
        let names: Vec<_> = policies.iter().map(Policy::name).take(20).collect();
        let wrong = name.map_or("must name".to_owned(), |name| format!("{name:?} is not"));
        place.error(format_args!(
            "{wrong} one of the policies ({})",
            names.join(", ")
        ))
    })
}

fn source(
    traffic: &Traffic,
    place: Place,
    fleet: &Fleet,
    per_second: impl Fn(Load) -> f64,
) -> Result<Source, ScenarioError> {
    match (&traffic.loaded, traffic.rate, traffic.burst) {
        (Some(trace), None, None) => {
            let find = |name: &str| fleet.find(name, place.key("trace"));
            let nodes: Result<_, _> = trace.nodes().iter().map(|name| find(name)).collect();
            Ok(Source::Trace(Arc::clone(trace), nodes?))
        }
        (None, Some(rate), None) => Ok(Source::Rate {
            first: per_second(rate),
            last: per_second(traffic.ramp_to.unwrap_or(rate)),
            arrivals: traffic.arrivals,
        }),
        (None, None, Some(size)) => {
            let every = traffic.every.map(|every| nanos(every.0));
            (place.key("burst")).require(size > 0, "must be at least 1")?;
            (place.key("every")).require(every != Some(0), "must be longer than 0")?;
            Ok(Source::Burst { size, every })
        }
        _ => Err(place.error("needs exactly one of `trace`, `rate` and `burst`")),
    }
}

fn key_choice(traffic: &Traffic, place: Place) -> Result<KeyChoice, ScenarioError> {
    let Some(keys) = traffic.keys else {
        return Ok(KeyChoice::One);
    };
    (place.key("keys")).require(
        (1..=MAX_TOKENS).contains(&keys),
        format_args!("must be from 1 to {MAX_TOKENS}"),
    )?;
    let Some(exponent) = traffic.zipf else {
        return Ok(KeyChoice::Even(keys));
    };
    (Zipf::new(keys as f64, exponent).ok())
        .filter(|_| exponent <= 10.0)
        .map(KeyChoice::Zipf)
        .ok_or_else(|| place.key("zipf").error("must be from 0 to 10"))
}

/// Refuses a key that the rest of the table would leave without effect.
fn check_keys(traffic: &Traffic, place: Place) -> Result<(), ScenarioError> {
    let generated = (
        traffic.loaded.is_none(),
        "`rate` or `burst`; a trace has its own",
    );
    let rate = (traffic.rate.is_some(), "`rate`");
    let keys = [
        ("ramp_to", traffic.ramp_to.is_some(), rate),
        ("arrivals", traffic.arrivals != Arrivals::Even, rate),
        (
            "every",
            traffic.every.is_some(),
            (traffic.burst.is_some(), "`burst`"),
        ),
        ("key", traffic.key.is_some(), generated),
        ("keys", traffic.keys.is_some(), generated),
        ("cost", traffic.cost.is_some(), generated),
        ("max_cost", traffic.max_cost.is_some(), generated),
        (
            "zipf",
            traffic.zipf.is_some(),
            (traffic.keys.is_some(), "`keys`"),
        ),
        (
            "move_every",
            traffic.move_every.is_some(),
            (traffic.route == Route::Moving, "route = \"moving\""),
        ),
        (
            "attempts",
            traffic.attempts.is_some(),
            (traffic.retry != Retry::Never, "`retry`"),
        ),
    ];
    keys.into_iter()
        .try_for_each(|(key, given, (applies, with))| {
            (place.key(key)).require(!given || applies, format_args!("only goes with {with}"))
        })
}
