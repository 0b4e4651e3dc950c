//! The charts of a run.

use std::time::Duration;

use driftgate_crdt::Policy;

use super::chart::{Band, Chart, Colour, Line, Stroke};
use super::figures::{seconds, time_unit};
use crate::check::{Kind, Rule};
use crate::{Sample, Simulation, Summary};

/// Rates are averaged over this many samples, or single requests would show as spikes.
const SMOOTHING: usize = 4;
/// More lines than this cannot be told apart.
const MOST_NODES_DRAWN: usize = 36;

pub(super) struct Charts<'a> {
    simulation: &'a Simulation,
    samples: &'a [Sample],
    policy: &'a Policy,
    /// The rule of the watched key, unless that is exempt.
    rule: Option<Rule>,
    /// The x axis's unit, in seconds.
    unit: (f64, &'static str),
}

impl<'a> Charts<'a> {
    pub fn new(simulation: &'a Simulation, summary: &'a Summary) -> Self {
        let series = &summary.series;
        let (checker, rules) = simulation.checker();
        Self {
            simulation,
            samples: &series.samples,
            policy: &simulation.policies()[series.policy],
            rule: rules[series.policy]
                .for_key(&series.key)
                .map(|rule| checker.rule(rule).clone()),
            unit: time_unit(simulation.duration().as_secs_f64()),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = Chart> {
        let watched = self
            .rule
            .iter()
            .flat_map(|rule| [self.in_use(rule), self.drift()]);
        [self.admitted()]
            .into_iter()
            .chain(watched)
            .chain([self.waits(), self.chatter()])
    }

    pub fn admitted(&self) -> Chart {
        let paced = self
            .rule
            .as_ref()
            .filter(|rule| rule.kind != Kind::Concurrency);
        let per = paced.map_or(1.0, |rule| rule.period.as_secs_f64());
        let mut lines = vec![
            Line::new(
                "offered",
                Colour::GREY,
                Stroke::Area,
                self.rate(per, |sample| sample.key.offered),
            ),
            Line::new(
                "one ideal central limiter",
                Colour::ORANGE,
                Stroke::Thin,
                self.rate(per, |sample| sample.key.central),
            ),
            Line::new(
                "admitted by the fleet",
                Colour::BLUE,
                Stroke::Bold,
                self.rate(per, |sample| sample.key.admitted),
            ),
        ];
        let highest = |lines: &[Line]| {
            lines
                .iter()
                .flat_map(|line| &line.points)
                .map(|point| point.1)
                .fold(0.0, f64::max)
        };
        let limit = paced.map_or(0.0, |rule| rule.count as f64);
        // An attack at many times the limit would flatten everything else.
        let cap = (1.05 * highest(&lines[1..])).max(4.0 * limit).max(1.0);
        if highest(&lines) > cap {
            lines[0].label = format!("offered (up to {:.0}, cut off at the top)", highest(&lines));
        }
        lines.extend(paced.map(|_| self.level("limit", Colour::BLACK, limit)));
        let (name, nodes) = (self.policy.name(), self.simulation.nodes().len());
        let subtitle = format!(
            "Tokens in {} for the busiest key of {name}, summed over {nodes} nodes.",
            seconds(per)
        );
        Chart {
            y_cap: Some(cap),
            ..self.chart("Admitted against the limit", subtitle, 250.0, lines)
        }
    }

    fn in_use(&self, rule: &Rule) -> Chart {
        let burst = rule.burst as f64;
        let used: Vec<_> = self
            .samples
            .iter()
            .map(|sample| (self.x(sample.time), sample.in_use))
            .collect();
        // A term counts for the intervals that touch it, and none begins before the key was last full.
        let mut last_full = Duration::ZERO;
        let bound = self.samples.iter().map(|sample| {
            let terms = rule
                .terms
                .iter()
                .filter(|term| term.from <= sample.time && term.until >= last_full);
            let tokens = burst
                + rule.overshoot
                + terms.map(|term| rule.worth(term, sample.time)).sum::<f64>();
            if sample.in_use == 0.0 {
                last_full = sample.time;
            }
            (self.x(sample.time), tokens)
        });
        let cap = 1.5
            * used
                .iter()
                .map(|point| point.1)
                .fold(burst + rule.overshoot, f64::max);
        // Drawn along the top, a higher bound would pass for a lower one.
        let bound = bound.map(|(x, tokens)| (x, if tokens > cap { f64::NAN } else { tokens }));
        let lines = vec![
            Line::new("in use", Colour::BLUE, Stroke::Bold, used),
            self.level("burst", Colour::BLACK, burst),
            Line::new(
                "bound: burst + overshoot + what faults may add (where it fits the chart)",
                Colour::RED,
                Stroke::Thin,
                bound,
            ),
        ];
        let subtitle = "Tokens of that key admitted and not yet come back. What lies above the burst is overshoot.";
        self.chart("Admitted against the bound", subtitle, 200.0, lines)
    }

    fn drift(&self) -> Chart {
        let nodes = self.simulation.nodes();
        let every = nodes.len().div_ceil(MOST_NODES_DRAWN);
        let lines = nodes
            .iter()
            .enumerate()
            .step_by(every)
            .map(|(index, node)| {
                let points = self
                    .samples
                    .iter()
                    .map(|sample| (self.x(sample.time), sample.drift[index].unwrap_or(f64::NAN)));
                Line::new(
                    &self.simulation.fleet.regions[node.region],
                    Colour::nth(node.region),
                    Stroke::Thin,
                    points,
                )
            });
        let which = if every == 1 {
            "each node".to_owned()
        } else {
            format!("one node in {every}")
        };
        let subtitle = format!(
            "Tokens of that key that a node believes are left, less those truly left; a line for {which}, coloured by region."
        );
        self.chart("Drift", subtitle, 170.0, lines.collect())
    }

    fn waits(&self) -> Chart {
        let longest = self
            .samples
            .iter()
            .map(|sample| (self.x(sample.time), sample.longest_wait.as_secs_f64() * 1e3));
        let max_wait = self.policy.spec().max_wait.0.as_secs_f64() * 1e3;
        let lines = vec![
            Line::new("longest wait", Colour::GREEN, Stroke::Thin, longest),
            self.level("max_wait", Colour::BLACK, max_wait),
        ];
        self.chart(
            "Waits",
            "Milliseconds that a check waited for a loan, over all keys.",
            140.0,
            lines,
        )
    }

    fn chatter(&self) -> Chart {
        let lines = vec![
            Line::new(
                "requests",
                Colour::GREY,
                Stroke::Area,
                self.rate(1.0, |sample| sample.all.offered),
            ),
            Line::new(
                "checks that waited",
                Colour::GREEN,
                Stroke::Thin,
                self.rate(1.0, |sample| sample.waits),
            ),
            Line::new(
                "limiter messages",
                Colour::BLUE,
                Stroke::Bold,
                self.rate(1.0, |sample| sample.messages),
            ),
        ];
        self.chart(
            "Chatter",
            "A second, over the whole fleet and all keys; membership traffic is left out.",
            170.0,
            lines,
        )
    }

    fn chart(
        &self,
        title: &str,
        subtitle: impl Into<String>,
        plot_height: f64,
        lines: Vec<Line>,
    ) -> Chart {
        let (unit, x_unit) = self.unit;
        let x_end = self.x(self.simulation.duration());
        let bands = self.simulation.faults().iter().map(|fault| Band {
            label: fault.label.clone(),
            from: fault.at / unit,
            until: fault.until.map_or(x_end, |until| until / unit),
        });
        let bands = bands.filter(|band| band.from <= x_end).collect();
        Chart {
            title: title.to_owned(),
            subtitle: subtitle.into(),
            x_end,
            x_unit,
            y_cap: None,
            plot_height,
            lines,
            bands,
        }
    }

    fn x(&self, time: Duration) -> f64 {
        time.as_secs_f64() / self.unit.0
    }

    fn level(&self, label: &str, colour: Colour, y: f64) -> Line {
        Line::new(
            label,
            colour,
            Stroke::Dashed,
            [(0.0, y), (self.x(self.simulation.duration()), y)],
        )
    }

    /// How much of `amount` there is in `per` seconds, over time.
    fn rate(&self, per: f64, amount: fn(&Sample) -> u64) -> Vec<(f64, f64)> {
        let mut from = Duration::ZERO;
        // The last sample also has what was decided after the end, which would show as a spike.
        let whole = &self.samples[..self.samples.len().saturating_sub(1)];
        let points = whole.chunks(SMOOTHING).map(|samples| {
            let until = samples[samples.len() - 1].time;
            let start = std::mem::replace(&mut from, until);
            let total: f64 = samples.iter().map(|sample| amount(sample) as f64).sum();
            (
                self.x((start + until) / 2),
                total * per / (until - start).as_secs_f64(),
            )
        });
        let mut points: Vec<_> = points.filter(|point| point.1.is_finite()).collect();
        if let (Some(&(_, first)), Some(&(_, last))) = (points.first(), points.last()) {
            points.insert(0, (0.0, first));
            points.push((self.x(from), last));
        }
        points
    }
}
