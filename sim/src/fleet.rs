//! The nodes of a scenario and the links between them.

use std::ops::Range;
use std::time::Duration;

use driftgate_crdt::text::Percent;
use foldhash::HashMap;

use crate::check::{Nanos, nanos};
use crate::scenario::{Place, Scenario, ScenarioError};

/// The most nodes that a scenario takes.
pub const MAX_NODES: usize = 1024;

/// A node of the fleet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// Its name, such as `us-0`.
    pub name: String,
    /// Which of the scenario's regions it is in.
    pub region: usize,
}

/// The path from one node to another while nothing is wrong.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Path {
    pub delay: Nanos,
    pub jitter: f64,
    pub loss: f64,
    pub duplicate: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct Fleet {
    pub nodes: Vec<Node>,
    pub regions: Vec<String>,
    /// Regions and nodes by their names in lower case.
    named: HashMap<String, Range<usize>>,
    paths: Vec<Path>,
}

impl Fleet {
    pub fn new(scenario: &Scenario, notes: &mut Vec<String>) -> Result<Self, ScenarioError> {
        let mut fleet = Self {
            nodes: Vec::new(),
            regions: Vec::new(),
            named: HashMap::default(),
            paths: Vec::new(),
        };
        Place::top("region").require(
            !scenario.regions.is_empty(),
            "a scenario needs a [[region]], with a `name` and a number of `nodes`",
        )?;
        for (index, region) in scenario.regions.iter().enumerate() {
            let place = Place::nth("region", index);
            let first = fleet.len();
            place.key("nodes").require(
                (1..=MAX_NODES - first).contains(&region.nodes),
                format_args!("a region has at least 1 node, and the fleet at most {MAX_NODES}"),
            )?;
            let name = region.name.trim();
            (place.key("name"))
                .require((1..=64).contains(&name.len()), "must be 1 to 64 bytes long")?;
            let mut names = vec![(name.to_owned(), first..first + region.nodes)];
            for number in 0..region.nodes {
                let name = format!("{name}-{number}");
                names.push((name.clone(), first + number..first + number + 1));
                fleet.nodes.push(Node {
                    name,
                    region: index,
                });
            }
            for (name, nodes) in names {
                let fresh = fleet.named.insert(name.to_lowercase(), nodes).is_none();
                (place.key("name")).require(
                    fresh,
                    format_args!("{name:?} is taken by another region or node"),
                )?;
            }
            fleet.regions.push(name.to_owned());
        }
        fleet.connect(scenario, notes)?;
        Ok(fleet)
    }

    fn connect(
        &mut self,
        scenario: &Scenario,
        notes: &mut Vec<String>,
    ) -> Result<(), ScenarioError> {
        let (network, place) = (&scenario.network, Place::top("network"));
        let usual = Path {
            delay: delay(network.delay.0, place)?,
            jitter: fraction(network.jitter, place.key("jitter"))?,
            loss: fraction(network.loss, place.key("loss"))?,
            duplicate: fraction(network.duplicate, place.key("duplicate"))?,
        };
        let count = self.len();
        self.paths = vec![usual; count * count];
        let mut linked = vec![false; count * count];
        for (index, link) in scenario.links.iter().enumerate() {
            let place = Place::nth("link", index);
            let share = |written: Option<Percent>, key, usual| {
                written.map_or(Ok(usual), |percent| fraction(percent, place.key(key)))
            };
            let path = Path {
                delay: (link.delay).map_or(Ok(usual.delay), |span| delay(span.0, place))?,
                jitter: share(link.jitter, "jitter", usual.jitter)?,
                loss: share(link.loss, "loss", usual.loss)?,
                duplicate: share(link.duplicate, "duplicate", usual.duplicate)?,
            };
            let place = place.key("between");
            let [one, other] = &link.between[..] else {
                return Err(place.error("must name two regions or nodes, as in [\"us\", \"eu\"]"));
            };
            let others = self.find(other, place)?;
            for a in self.find(one, place)? {
                for at in others.clone().flat_map(|b| [a * count + b, b * count + a]) {
                    (self.paths[at], linked[at]) = (path, true);
                }
            }
        }
        let region = |node: usize| self.nodes[node].region;
        let unlinked =
            (0..count * count).find(|at| !linked[*at] && region(at / count) != region(at % count));
        notes.extend(unlinked.map(|at| {
            let (one, other) = (
                &self.regions[region(at / count)],
                &self.regions[region(at % count)],
            );
            format!(
                "no [[link]] joins {one} and {other}: regions without one are {} apart",
                network.delay
            )
        }));
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn path(&self, from: usize, to: usize) -> &Path {
        &self.paths[from * self.len() + to]
    }

    pub fn paths(&self) -> &[Path] {
        &self.paths
    }

    /// The nodes of a region, or the node, of this name.
    pub fn find(&self, name: &str, place: Place) -> Result<Range<usize>, ScenarioError> {
        let found = self.named.get(&name.trim().to_lowercase());
        found.cloned().ok_or_else(|| {
            let (first, last) = (&self.nodes[0].name, &self.nodes[self.len() - 1].name);
            let regions = self.regions.join(", ");
            place.error(format_args!(
                "{name:?} is not a region ({regions}) or a node ({first} to {last})"
            ))
        })
    }

    /// The nodes that a list of names stands for, in order; all of them for an empty list.
    pub fn select(&self, names: &[String], place: Place) -> Result<Vec<usize>, ScenarioError> {
        let mut seen = vec![false; self.len()];
        let mut nodes = Vec::new();
        for name in names {
            let found = self.find(name, place)?;
            nodes.extend(found.filter(|&node| !std::mem::replace(&mut seen[node], true)));
        }
        if names.is_empty() {
            nodes.extend(0..self.len());
        }
        Ok(nodes)
    }
}

pub(crate) fn fraction(percent: Percent, place: Place) -> Result<f64, ScenarioError> {
    let fraction = percent.fraction();
    place.require((0.0..=1.0).contains(&fraction), "must be from 0% to 100%")?;
    Ok(fraction)
}

pub(crate) fn delay(delay: Duration, table: Place) -> Result<Nanos, ScenarioError> {
    (table.key("delay")).require(delay <= Duration::from_secs(600), "must be at most 10min")?;
    Ok(nanos(delay))
}
