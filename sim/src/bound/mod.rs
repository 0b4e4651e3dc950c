//! The documented bound of a scenario, term by term, worked out without running it.

mod sides;

use std::time::Duration;

use driftgate_crdt::{OnPartition, Quota};

use self::sides::Phase;
use crate::Simulation;
use crate::check::{Kind, Nanos, Rule, Term, nanos};
use crate::faults::{Absence, During, Effect, HANDSHAKE_DELAYS, NEVER, NOTICE_DEATH};

/// A share changing hands, at some time `during` this.
struct Handover {
    cause: String,
    during: During,
    /// The fewest members that the share can have been dealt over.
    members: usize,
}

pub(crate) struct Bound<'a> {
    simulation: &'a Simulation,
    /// How long an undisturbed cluster takes to agree on a change and let its old loans end.
    settle: Nanos,
    /// When agreement may be held up.
    disturbances: Vec<During>,
    /// The number of members, from each time on.
    members: Vec<(Nanos, usize)>,
    phases: Vec<Phase>,
    handovers: Vec<Handover>,
    /// Who may start without meeting the cluster, when, and after what.
    dark_starts: Vec<(usize, Nanos, Absence)>,
}

impl<'a> Bound<'a> {
    pub fn new(simulation: &'a Simulation) -> Self {
        let settle = settle_time(simulation);
        let mut bound = Self {
            simulation,
            settle,
            disturbances: disturbances(simulation, settle),
            members: members(simulation),
            phases: sides::phases(simulation, settle),
            handovers: Vec::new(),
            dark_starts: Vec::new(),
        };
        for (node, outages) in simulation.faults.outages.iter().enumerate() {
            for outage in outages {
                let During { from, until } = outage.during;
                if outage.cause == Absence::Left {
                    bound.hand_over(node, "leaves", from, from);
                }
                if until != NEVER {
                    bound.hand_over(node, "starts", until, until);
                    if !is_met(simulation, node, until, settle) {
                        bound.dark_starts.push((node, until, outage.cause));
                    }
                }
            }
        }
        bound.add_takeovers();
        bound.handovers.sort_by_key(|handover| handover.during.from);
        bound
    }

    /// When the cluster has settled after something that happened at `time`.
    pub fn settled(&self, time: Nanos) -> Nanos {
        let calm = time.saturating_add(self.settle);
        let ahead = self.disturbances.partition_point(|span| span.from <= calm);
        let last = self.disturbances[..ahead].last();
        last.map_or(calm, |span| {
            calm.max(span.until.saturating_add(self.settle))
        })
    }

    fn add_takeovers(&mut self) {
        let faults = &self.simulation.faults;
        let mut found = Vec::new();
        for (index, phase) in self.phases.iter().enumerate() {
            let before = index.checked_sub(1).map(|index| &self.phases[index]);
            let now = phase.during.from;
            for (node, &taken) in phase.taken.iter().enumerate() {
                let was_taken = before.is_some_and(|before| before.taken[node]);
                let serves = |time| faults.absence(node, time).is_none();
                // The shares that a split doubles when it begins are in the split's own term.
                let begins_split = serves(now)
                    && !faults.is_paused(node, now)
                    && !before.is_some_and(Phase::is_split);
                if taken && !was_taken && !begins_split {
                    let latest = now.saturating_add(sides::slack(self.simulation));
                    found.push((node, "is taken over", now, latest));
                } else if was_taken && !taken && serves(now - 1) {
                    found.push((
                        node,
                        "gets its share back",
                        now.saturating_sub(self.settle),
                        now,
                    ));
                }
            }
        }
        for (node, what, earliest, latest) in found {
            self.hand_over(node, what, earliest, latest);
        }
    }

    fn hand_over(&mut self, node: usize, what: &str, earliest: Nanos, latest: Nanos) {
        let during = During {
            from: earliest,
            until: self.settled(latest),
        };
        let first = self
            .members
            .partition_point(|step| step.0 < during.from)
            .saturating_sub(1);
        let present = self.members[first..]
            .iter()
            .take_while(|step| step.0 <= during.until);
        let dealt = (self.phases.iter())
            .filter(|phase| phase.during.from <= during.until && phase.during.until >= during.from)
            .flat_map(|phase| phase.sides.iter().map(|side| side.dealt_over));
        let others = present.map(|step| step.1).chain(dealt).min().unwrap_or(0);
        let fleet = &self.simulation.fleet;
        self.handovers.push(Handover {
            cause: format!("{} {what}", fleet.nodes[node].name),
            during,
            members: fleet.len().min(others + 1),
        });
    }

    /// A node that reaches nobody serves its part of every key, as one of the members that it
    /// expects. That is extra, unless the others have kept the very same share unused for it.
    fn add_dark_starts(&self, quota: &Quota, mut add: impl FnMut(String, During, f64)) {
        let Simulation {
            faults,
            fleet,
            settings,
            ..
        } = self.simulation;
        let is_kept = settings.on_partition == OnPartition::Hold
            && quota.holders(fleet.len()) == faults.seeds().count();
        for &(node, start, cause) in &self.dark_starts {
            if !(is_kept && cause == Absence::Crashed) {
                let expected = 1 + faults.seeds().filter(|&seed| seed != node).count();
                // It waits for the members that it expects, and a second for any others.
                let wait = match expected.max(settings.expected_nodes) {
                    1 => Duration::from_secs(1),
                    _ => settings.drift_window.max(Duration::from_secs(1)) * 3,
                };
                let during = During {
                    from: start + nanos(wait) * 9 / 10,
                    until: self.settled(start + nanos(wait)),
                };
                let cause = format!(
                    "{} starts where it may reach nobody",
                    fleet.nodes[node].name
                );
                add(
                    cause,
                    during,
                    1.0 / expected.max(settings.expected_nodes) as f64,
                );
            }
        }
    }

    /// Adds to a rule what this scenario's faults allow its quota.
    pub fn add_terms(&self, quota: &Quota, rule: &mut Rule) {
        let whole = quota.burst() as f64 + quota.overshoot();
        let mut add = |cause: String, during: During, tokens, rate| {
            let until = match during.until {
                NEVER => Duration::MAX,
                until => Duration::from_nanos(until),
            };
            let from = Duration::from_nanos(during.from);
            rule.terms.push(Term {
                cause,
                from,
                until,
                tokens,
                rate,
            });
        };
        for handover in &self.handovers {
            let share = whole / quota.holders(handover.members) as f64;
            add(handover.cause.clone(), handover.during, share, 0.0);
        }
        let nodes = &self.simulation.fleet.nodes;
        let regions: Vec<_> = nodes
            .chunk_by(|a, b| a.region == b.region)
            .map(<[_]>::len)
            .collect();
        self.add_dark_starts(quota, |cause, during, part| {
            add(cause, during, whole * part, part)
        });
        for split in self.phases.chunk_by(|a, b| a.is_split() == b.is_split()) {
            let extra = split
                .iter()
                .map(|phase| phase.extra(quota, &regions))
                .fold(0.0, f64::max);
            if extra > 0.0 {
                let during = During {
                    from: split[0].during.from,
                    until: split[split.len() - 1].during.until,
                };
                let cause = format!("a split serves {:.2}× the limit", 1.0 + extra);
                add(cause, during, whole * extra, extra);
            }
        }

        let skews = &self.simulation.faults.skews;
        let window = nanos(self.simulation.settings.drift_window);
        for skew in skews.iter().filter(|_| quota.algorithm().is_bucket()) {
            // A loan that was timed by the wrong clock is gone two drift windows later.
            let during = During {
                until: skew.during.until.saturating_add(2 * window),
                ..skew.during
            };
            if skew.rate != 0.0 {
                let cause = format!("a clock is off by {:+.3}%", skew.rate * 100.0);
                add(cause, during, 0.0, skew.rate.abs());
            }
            if skew.tick > 0 {
                let tokens = quota.limit().per_second() * skew.tick as f64 / 1e9;
                add("a clock ticks in steps".to_owned(), during, tokens, 0.0);
            }
        }
        if rule.kind != Kind::Bucket {
            let steps = |tick: Nanos| tick as f64 / nanos(rule.period) as f64;
            rule.fast_clock = skews
                .iter()
                .map(|skew| skew.rate.abs() + steps(skew.tick))
                .sum();
        }
    }
}

/// Discovery, then two rounds of heartbeats to agree and one drift window for loans to end;
/// longer in proportion to the round trips that the network loses.
fn settle_time(simulation: &Simulation) -> Nanos {
    let paths = simulation.fleet.paths();
    let delay = paths.iter().map(|path| path.delay).max().unwrap_or(0);
    let loss = paths.iter().map(|path| path.loss).fold(0.0, f64::max);
    let calm = NOTICE_DEATH + 3 * nanos(simulation.settings.drift_window) + 4 * delay;
    (calm as f64 / (1.0 - loss).powi(4)) as Nanos
}

/// Whether a node that starts is sure to hear from a member within its first drift window.
fn is_met(simulation: &Simulation, node: usize, start: Nanos, settle: Nanos) -> bool {
    let Simulation { faults, fleet, .. } = simulation;
    let window = nanos(simulation.settings.drift_window);
    let first = During {
        from: start,
        until: start.saturating_add(2 * window),
    };
    let is_awake = |node: usize| {
        !faults.pauses[node]
            .iter()
            .any(|pause| pause.overlaps(first))
    };
    let answers = |seed: usize| {
        let path = fleet.path(node, seed);
        let (mut delay, mut loss) = ((HANDSHAKE_DELAYS + 2) * path.delay, path.loss);
        let between = faults
            .links
            .iter()
            .filter(|fault| fault.affects(node, seed) || fault.affects(seed, node));
        for fault in between.filter(|fault| fault.during.overlaps(first)) {
            match fault.effect {
                Effect::Cut => loss = 1.0,
                Effect::Loss(more) => loss += more,
                Effect::Delay(_, most) => delay += 2 * most,
                Effect::Duplicate(_) => {}
            }
        }
        let outage = faults.outage_from(seed, start.saturating_sub(settle));
        let is_member = outage.is_none_or(|outage| outage.during.from >= first.until);
        is_member && is_awake(seed) && delay < window && loss <= 0.5
    };
    is_awake(node) && faults.seeds().any(|seed| seed != node && answers(seed))
}

fn disturbances(simulation: &Simulation, settle: Nanos) -> Vec<During> {
    let faults = &simulation.faults;
    let failover = nanos(simulation.settings.failover_after);
    // A member that is away holds up agreement until it has failed over.
    let outages = (faults.outages.iter().flatten())
        .filter(|outage| outage.cause != Absence::NotJoined)
        .map(|outage| {
            let During { from, until } = outage.during;
            let unnoticed = if outage.cause == Absence::Crashed {
                failover
            } else {
                0
            };
            During {
                from,
                until: until.min(from.saturating_add(unnoticed)),
            }
        });
    let mut spans: Vec<_> = (faults.links.iter().map(|fault| fault.during))
        .chain(faults.pauses.iter().flatten().copied())
        .chain(outages)
        .collect();
    During::merge(&mut spans, settle);
    spans
}

fn members(simulation: &Simulation) -> Vec<(Nanos, usize)> {
    let holds = simulation.settings.on_partition == OnPartition::Hold;
    let mut changes: Vec<_> = (simulation.faults.outages.iter().flatten())
        .filter(|outage| !(holds && outage.cause == Absence::Crashed))
        .flat_map(|outage| [(outage.during.from, -1), (outage.during.until, 1)])
        .collect();
    changes.sort_unstable();
    let mut steps = vec![(0, simulation.fleet.len())];
    for (time, change) in changes {
        steps.push((time, steps[steps.len() - 1].1.saturating_add_signed(change)));
    }
    steps
}
