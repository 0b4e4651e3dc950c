//! Who may have failed whom over, and so which sides serve a limit at once.

use std::collections::BTreeMap;

use driftgate_crdt::{OnPartition, Quota};

use crate::Simulation;
use crate::check::{Nanos, nanos};
use crate::faults::{Absence, During, Effect, NEVER, NOTICE_DEATH};

/// Loss counts as a split if it drops every heartbeat of a `failover_after` at least this often.
const SILENCE_ODDS: f64 = 1e-4;

/// A stretch of time in which the sides stay the same.
pub(super) struct Phase {
    pub during: During,
    pub sides: Vec<Side>,
    /// The nodes whose shares some side may have taken over.
    pub taken: Vec<bool>,
    /// Some node is in a minority, where it can stand in for holders that it does not hear.
    has_minority: bool,
}

/// Running nodes that hear the same members.
pub(super) struct Side {
    /// How many of them are in each region.
    nodes: Vec<usize>,
    /// The fewest members that their shares can be dealt over.
    pub dealt_over: usize,
}

impl Phase {
    pub fn is_split(&self) -> bool {
        self.sides.len() > 1 && (self.has_minority || self.taken.contains(&true))
    }

    /// How much more than one whole limit the sides hold together, as a fraction of it.
    pub fn extra(&self, quota: &Quota, regions: &[usize]) -> f64 {
        let held = self.sides.iter().map(|side| {
            let holders = quota.holders(side.dealt_over);
            side.most_holders(holders, regions) as f64 / holders as f64
        });
        if self.is_split() {
            held.sum::<f64>() - 1.0
        } else {
            0.0
        }
    }
}

impl Side {
    /// The most shares of one key that this side holds, given the size of each region.
    fn most_holders(&self, holders: usize, regions: &[usize]) -> usize {
        let within =
            |sizes: &[usize], rounds| sizes.iter().map(|&size| size.min(rounds)).sum::<usize>();
        if self.dealt_over < regions.iter().sum() {
            return within(&self.nodes, holders).min(holders);
        }
        // The regions take turns to seat a holder. A side that gets none has one stand in.
        let rounds = (1..=holders)
            .take_while(|&rounds| within(regions, rounds) <= holders)
            .count();
        let last_round = self.nodes.iter().filter(|&&nodes| nodes > rounds).count();
        let left = holders - within(regions, rounds);
        (within(&self.nodes, rounds) + last_round.min(left)).max(1)
    }
}

/// How much longer than its cause a silence can be: it runs from the last heartbeat before to
/// the first one after.
pub(super) fn slack(simulation: &Simulation) -> Nanos {
    2 * nanos(simulation.settings.drift_window)
}

/// One node's silence towards another, from when it may have been failed over.
struct Silence {
    during: During,
    /// The cause is loss, so the two may just as well hear each other.
    unsure: bool,
}

fn silences(simulation: &Simulation, from: usize, to: usize, settle: Nanos) -> Vec<Silence> {
    let Simulation {
        faults, settings, ..
    } = simulation;
    let (failover, slack) = (nanos(settings.failover_after), slack(simulation));
    let heartbeats = settings
        .failover_after
        .div_duration_f64(settings.drift_window);
    let links = || faults.links.iter().filter(|fault| fault.affects(from, to));
    let base = simulation.fleet.path(from, to).loss;
    let is_heavy = |loss: f64| (1.0 - (1.0 - loss) * (1.0 - base)).powf(heartbeats) >= SILENCE_ODDS;

    let mut spans: Vec<_> = faults.pauses[from]
        .iter()
        .chain(&faults.pauses[to])
        .copied()
        .collect();
    let mut lossy = Vec::from_iter(is_heavy(0.0).then_some(During {
        from: 0,
        until: NEVER,
    }));
    for fault in links() {
        match fault.effect {
            Effect::Cut => spans.push(fault.during),
            Effect::Loss(loss) if is_heavy(loss) => lossy.push(fault.during),
            // A sudden delay leaves a gap as long as itself; a random one can at any time.
            Effect::Delay(least, most) if most - least + slack >= failover => {
                lossy.push(fault.during)
            }
            Effect::Delay(_, most) => spans.push(During {
                until: fault.during.from + most,
                ..fault.during
            }),
            _ => {}
        }
    }
    let crashes = || {
        faults.outages[from]
            .iter()
            .filter(|outage| outage.cause == Absence::Crashed)
    };
    spans.extend(crashes().map(|outage| During {
        until: outage.during.until.saturating_add(NOTICE_DEATH),
        ..outage.during
    }));
    spans.extend(&lossy);
    During::merge(&mut spans, slack);

    let outlasting = spans
        .into_iter()
        .filter(|span| span.until - span.from >= failover - slack);
    outlasting
        .map(|span| {
            // A node that starts afresh brings no share back with it.
            let restart = span.until.saturating_sub(NOTICE_DEATH);
            let restarts = crashes().any(|outage| outage.during.until == restart);
            Silence {
                during: During {
                    from: span.from + (failover - slack),
                    until: if restarts {
                        restart
                    } else {
                        span.until.saturating_add(settle)
                    },
                },
                unsure: (lossy.iter())
                    .any(|loss| loss.from <= span.until && span.from <= loss.until),
            }
        })
        .collect()
}

/// The phases of a run, in order; none if no share is ever taken over.
pub(super) fn phases(simulation: &Simulation, settle: Nanos) -> Vec<Phase> {
    let Simulation {
        faults, settings, ..
    } = simulation;
    let count = simulation.fleet.len();
    if settings.on_partition == OnPartition::Hold {
        return Vec::new();
    }
    let silent: Vec<_> = (0..count * count)
        .map(|pair| match (pair % count, pair / count) {
            (from, to) if from == to => Vec::new(),
            (from, to) => silences(simulation, from, to, settle),
        })
        .collect();
    if silent.iter().all(Vec::is_empty) {
        return Vec::new();
    }

    let forget = nanos(settings.forget_after - settings.failover_after);
    let forgotten = |silence: &Silence| silence.during.from.saturating_add(forget);
    let spans = (faults.outages.iter().flatten().map(|outage| outage.during))
        .chain(faults.pauses.iter().flatten().copied())
        .chain(silent.iter().flatten().map(|silence| silence.during));
    let mut edges: Vec<_> = (spans.flat_map(|span| [span.from, span.until]))
        .chain(
            silent
                .iter()
                .flatten()
                .map(|silence| forgotten(silence).min(silence.during.until)),
        )
        .chain([0, NEVER])
        .collect();
    edges.sort_unstable();
    edges.dedup();

    // A node that finds itself in a minority keeps the share that it had.
    let mut dealt_over = vec![count; count];
    let phase = |edge: &[Nanos]| {
        let now = edge[0];
        let is_member = |node: &usize| {
            faults
                .absence(*node, now)
                .is_none_or(|cause| cause == Absence::Crashed)
        };
        let members: Vec<_> = (0..count).filter(is_member).collect();
        let mut sides = BTreeMap::new();
        let (mut taken, mut has_minority) = (vec![false; count], false);
        for node in (0..count)
            .filter(|&node| faults.absence(node, now).is_none() && !faults.is_paused(node, now))
        {
            let silence = |peer: usize| {
                silent[node * count + peer]
                    .iter()
                    .find(|silence| silence.during.contains(now))
            };
            let (heard, unheard): (Vec<usize>, Vec<usize>) =
                members.iter().partition(|&&peer| silence(peer).is_none());
            let silences = || unheard.iter().filter_map(|&peer| silence(peer));
            // Only a side that has taken over forgets, and then counts its majority anew.
            let dropped = silences()
                .filter(|silence| forgotten(silence) <= now)
                .count();
            let known = (members.len() - dropped).max(dealt_over[node].min(members.len()));
            let quorum = match settings.on_partition {
                OnPartition::Open => 1,
                _ => known.div_ceil(2),
            };
            if heard.len() + silences().filter(|silence| silence.unsure).count() >= quorum {
                dealt_over[node] = heard.len().max(quorum);
                unheard.iter().for_each(|&peer| taken[peer] = true);
            }
            has_minority |= heard.len() < quorum;
            let dealt_over = dealt_over[node].min(members.len());
            let side = sides.entry(heard).or_insert_with(|| Side {
                nodes: vec![0; simulation.fleet.regions.len()],
                dealt_over,
            });
            side.nodes[simulation.fleet.nodes[node].region] += 1;
            side.dealt_over = side.dealt_over.min(dealt_over);
        }
        Phase {
            during: During {
                from: now,
                until: edge[1],
            },
            sides: sides.into_values().collect(),
            taken,
            has_minority,
        }
    };
    edges.windows(2).map(phase).collect()
}
