//! A scenario's faults, checked and laid out in time.

use std::time::Duration;

use driftgate_crdt::COARSE_STEP;
use driftgate_crdt::text::Span;
use serde::Serialize;

use crate::check::{Nanos, nanos};
use crate::fleet::{self, Fleet};
use crate::scenario::{Direction, Fault, FaultKind, Place, ScenarioError};

pub(crate) const NEVER: Nanos = Nanos::MAX;

/// How long the real failure detector takes to find a node, and to miss one.
pub(crate) const NOTICE_LIFE: Nanos = 650_000_000;
pub(crate) const NOTICE_DEATH: Nanos = 1_150_000_000;

/// A connection takes two round trips.
pub(crate) const HANDSHAKE_DELAYS: Nanos = 4;

/// A fault as a report marks it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FaultSpan {
    /// Its kind and nodes, such as `partition eu`.
    pub label: String,
    /// When it begins, in seconds.
    pub at: f64,
    /// When it ends, if it does.
    pub until: Option<f64>,
}

/// A stretch of time, with its start and without its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct During {
    pub from: Nanos,
    pub until: Nanos,
}

impl During {
    pub fn contains(self, time: Nanos) -> bool {
        (self.from..self.until).contains(&time)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.from < other.until && other.from < self.until
    }

    /// Sorts stretches, and joins those that are at most `gap` apart.
    pub fn merge(spans: &mut Vec<Self>, gap: Nanos) {
        spans.sort_unstable();
        spans.dedup_by(|next, kept| {
            let joined = next.from <= kept.until.saturating_add(gap);
            if joined {
                kept.until = kept.until.max(next.until);
            }
            joined
        });
    }
}

/// What a network fault does to a message.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Effect {
    Cut,
    Loss(f64),
    Duplicate(f64),
    /// Any delay in this range is added.
    Delay(Nanos, Nanos),
}

#[derive(Clone, Debug)]
pub(crate) struct LinkFault {
    pub during: During,
    pub effect: Effect,
    nodes: Vec<bool>,
    peers: Vec<bool>,
    direction: Direction,
}

impl LinkFault {
    pub fn affects(&self, from: usize, to: usize) -> bool {
        (self.direction != Direction::In && self.nodes[from] && self.peers[to])
            || (self.direction != Direction::Out && self.nodes[to] && self.peers[from])
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Skew {
    pub during: During,
    pub nodes: Vec<usize>,
    pub offset: i64,
    pub rate: f64,
    pub tick: Nanos,
}

/// How a node came to be away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Absence {
    NotJoined,
    Crashed,
    Left,
}

#[derive(Clone, Debug)]
pub(crate) struct Outage {
    pub during: During,
    pub cause: Absence,
    /// The nodes that share its traffic. If there are none, the next live node takes it.
    pub heirs: Vec<usize>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Faults {
    pub spans: Vec<FaultSpan>,
    pub links: Vec<LinkFault>,
    pub skews: Vec<Skew>,
    /// For each node, in order and without overlap.
    pub outages: Vec<Vec<Outage>>,
    pub pauses: Vec<Vec<During>>,
}

impl Faults {
    pub fn new(written: &[Fault], fleet: &Fleet) -> Result<Self, ScenarioError> {
        let mut faults = Self {
            outages: vec![Vec::new(); fleet.len()],
            pauses: vec![Vec::new(); fleet.len()],
            ..Self::default()
        };
        for (index, fault) in written.iter().enumerate() {
            let place = Place::nth("fault", index);
            check_keys(fault, place)?;
            faults.add(fault, fleet, place)?;
        }
        for pauses in &mut faults.pauses {
            During::merge(pauses, 0);
        }
        for outages in &mut faults.outages {
            outages.sort_by_key(|outage| (outage.during.from, outage.cause));
            outages.dedup_by(|next, kept| {
                let overlaps = next.during.from < kept.during.until;
                if overlaps {
                    kept.during.until = kept.during.until.max(next.during.until);
                }
                overlaps
            });
        }
        Ok(faults)
    }

    /// The outage that a node is in at `time`, or else its next one.
    pub fn outage_from(&self, node: usize, time: Nanos) -> Option<&Outage> {
        let outages = &self.outages[node];
        outages.get(outages.partition_point(|outage| outage.during.until <= time))
    }

    /// Why a node is away at `time`, if it is.
    pub fn absence(&self, node: usize, time: Nanos) -> Option<Absence> {
        let outage = self.outage_from(node, time)?;
        outage.during.contains(time).then_some(outage.cause)
    }

    /// The nodes that the cluster began with, which every node has as its seeds.
    pub fn seeds(&self) -> impl Iterator<Item = usize> {
        (0..self.outages.len()).filter(|&node| self.absence(node, 0) != Some(Absence::NotJoined))
    }

    pub fn is_paused(&self, node: usize, time: Nanos) -> bool {
        self.pauses[node].iter().any(|pause| pause.contains(time))
    }

    fn add(&mut self, fault: &Fault, fleet: &Fleet, place: Place) -> Result<(), ScenarioError> {
        let nodes = fleet.select(&fault.nodes, place.key("nodes"))?;
        let peers = fleet.select(&fault.peers, place.key("peers"))?;
        let mut during = During {
            from: nanos(fault.at.0),
            until: fault.until.map_or(NEVER, |until| nanos(until.0)),
        };
        (place.key("until")).require(during.from < during.until, "must be later than `at`")?;

        let mut away = |node: usize, from, until, cause, heirs: &[usize]| {
            let (during, heirs) = (During { from, until }, heirs.to_vec());
            self.outages[node].push(Outage {
                during,
                cause,
                heirs,
            });
        };
        let During { from, until } = during;
        match fault.kind {
            FaultKind::Crash => nodes
                .iter()
                .for_each(|&node| away(node, from, until, Absence::Crashed, &[])),
            FaultKind::Leave => nodes
                .iter()
                .for_each(|&node| away(node, from, until, Absence::Left, &[])),
            FaultKind::Failover => {
                let heirs: Vec<_> = peers
                    .into_iter()
                    .filter(|peer| !nodes.contains(peer))
                    .collect();
                nodes
                    .iter()
                    .for_each(|&node| away(node, from, until, Absence::Crashed, &heirs));
            }
            FaultKind::Join => {
                for &node in &nodes {
                    away(node, 0, from, Absence::NotJoined, &[]);
                    if until != NEVER {
                        away(node, until, NEVER, Absence::Left, &[]);
                    }
                }
            }
            FaultKind::Restart => {
                let span = |span: Option<Span>, secs| {
                    nanos(span.map_or(Duration::from_secs(secs), |span| span.0))
                };
                let (every, downtime) = (span(fault.every, 5), span(fault.downtime, 1));
                (place.key("every")).require(every > 0, "must be longer than 0")?;
                (place.key("downtime")).require(downtime > 0, "must be longer than 0")?;
                // With an end, the restarts go round the nodes until then.
                let turns = match until {
                    NEVER => nodes.len() as u64,
                    _ => (until - from).div_ceil(every),
                };
                (place.key("every"))
                    .require(turns <= 100_000, "makes more than 100000 restarts")?;
                for (turn, &node) in (0..turns).zip(nodes.iter().cycle()) {
                    let at = from
                        .saturating_add(turn.saturating_mul(every))
                        .min(NEVER / 2);
                    during.until = at + downtime;
                    away(node, at, during.until, Absence::Left, &[]);
                }
            }
            FaultKind::Pause => nodes
                .iter()
                .for_each(|&node| self.pauses[node].push(during)),
            FaultKind::Skew => self.skews.push(skew(fault, nodes, during, place)?),
            _ => self
                .links
                .push(link_fault(fault, fleet, &nodes, &peers, during, place)?),
        }

        let whom = if fault.nodes.is_empty() {
            "all".to_owned()
        } else {
            fault.nodes.join(", ")
        };
        self.spans.push(FaultSpan {
            label: format!("{} {whom}", fault.kind.name()),
            at: from as f64 / 1e9,
            until: (during.until != NEVER).then_some(during.until as f64 / 1e9),
        });
        Ok(())
    }
}

fn skew(
    fault: &Fault,
    nodes: Vec<usize>,
    during: During,
    place: Place,
) -> Result<Skew, ScenarioError> {
    place.require(
        fault.offset.is_some() || fault.rate.is_some() || fault.tick.is_some(),
        "a skew needs an `offset` such as \"-8h\", a `rate` such as \"+1%\" or a `tick`",
    )?;
    let rate = fault.rate.unwrap_or_default().fraction();
    (place.key("rate")).require(rate.abs() <= 0.5, "must be from -50% to +50%")?;
    let tick = fault.tick.unwrap_or_default().0;
    (place.key("tick")).require(
        tick <= COARSE_STEP,
        format_args!("must be at most {}", Span(COARSE_STEP)),
    )?;
    Ok(Skew {
        during,
        nodes,
        offset: fault.offset.unwrap_or(0),
        rate,
        tick: nanos(tick),
    })
}

fn link_fault(
    fault: &Fault,
    fleet: &Fleet,
    nodes: &[usize],
    peers: &[usize],
    during: During,
    place: Place,
) -> Result<LinkFault, ScenarioError> {
    let missing =
        |key, example| place.error(format_args!("needs `{key}`, as in {key} = \"{example}\""));
    let share = |written: Option<_>, key| {
        fleet::fraction(written.ok_or_else(|| missing(key, "30%"))?, place.key(key))
    };
    let delay = || {
        fleet::delay(
            fault.delay.ok_or_else(|| missing("delay", "500ms"))?.0,
            place,
        )
    };
    let effect = match fault.kind {
        FaultKind::Loss => Effect::Loss(share(fault.loss, "loss")?),
        FaultKind::Duplicate => Effect::Duplicate(share(fault.duplicate, "duplicate")?),
        FaultKind::Reorder => Effect::Delay(0, delay()?),
        FaultKind::Lag => {
            let (delay, jitter) = (
                delay()?,
                share(fault.jitter.or(Some(Default::default())), "jitter")?,
            );
            let spread = (delay as f64 * jitter) as Nanos;
            Effect::Delay(delay.saturating_sub(spread), delay + spread)
        }
        _ => Effect::Cut,
    };
    let mask = |chosen: &[usize]| {
        let mut mask = vec![false; fleet.len()];
        chosen.iter().for_each(|&node| mask[node] = true);
        mask
    };
    let (nodes, mut peers) = (mask(nodes), mask(peers));
    if fault.kind == FaultKind::Partition && fault.peers.is_empty() {
        peers = nodes.iter().map(|inside| !inside).collect();
        place.key("nodes").require(
            peers.contains(&true),
            "names the whole fleet, which leaves no other side: name one side only",
        )?;
    }
    Ok(LinkFault {
        during,
        effect,
        nodes,
        peers,
        direction: fault.direction,
    })
}

/// Refuses a key that the fault's kind would ignore.
fn check_keys(fault: &Fault, place: Place) -> Result<(), ScenarioError> {
    use FaultKind::*;
    let keys: [(_, _, &[FaultKind]); 11] = [
        (
            "peers",
            !fault.peers.is_empty(),
            &[Partition, Lag, Loss, Duplicate, Reorder, Failover],
        ),
        (
            "direction",
            fault.direction != Direction::Both,
            &[Partition, Lag, Loss, Duplicate, Reorder],
        ),
        ("delay", fault.delay.is_some(), &[Lag, Reorder]),
        ("jitter", fault.jitter.is_some(), &[Lag]),
        ("loss", fault.loss.is_some(), &[Loss]),
        ("duplicate", fault.duplicate.is_some(), &[Duplicate]),
        ("offset", fault.offset.is_some(), &[Skew]),
        ("rate", fault.rate.is_some(), &[Skew]),
        ("tick", fault.tick.is_some(), &[Skew]),
        ("every", fault.every.is_some(), &[Restart]),
        ("downtime", fault.downtime.is_some(), &[Restart]),
    ];
    for (key, given, kinds) in keys {
        if given && !kinds.contains(&fault.kind) {
            let kinds: Vec<_> = kinds.iter().map(|kind| kind.name()).collect();
            let (kind, kinds) = (fault.kind.name(), kinds.join(", "));
            return Err(place
                .key(key)
                .error(format_args!("means nothing for {kind}; it is for {kinds}")));
        }
    }
    let needs_nodes = [Partition, Crash, Pause, Join, Leave, Failover].contains(&fault.kind);
    place.require(
        !needs_nodes || !fault.nodes.is_empty(),
        "needs `nodes`: a list of regions or nodes, as in nodes = [\"eu\", \"us-0\"]",
    )
}
