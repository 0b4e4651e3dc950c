//! The trade-off of a search as a picture.

use super::{Trial, Tuning};
use crate::report::{Chart, Colour, Line, Stroke};

impl Tuning {
    /// Shortfall and waiting against the dial, as an SVG file.
    pub fn picture(&self) -> String {
        let trials = self.best_by(|setting| setting.overshoot);
        let dial = |trial: &Trial| 100.0 * trial.setting.overshoot.fraction();
        let x_end = trials.last().map_or(0.0, |trial| dial(trial));
        let curve = |figure: fn(&Trial) -> f64| {
            trials
                .iter()
                .map(move |trial| (dial(trial), 100.0 * figure(trial)))
        };
        let accepted = [0.0, x_end].map(|x| (x, 100.0 * self.goal.shortfall.fraction()));
        let chart = Chart {
            title: "What the overshoot dial buys".to_owned(),
            subtitle: "Per cent, against the dial, with the best drift window and max_wait for each; the worst of all seeds.".to_owned(),
            x_end,
            x_unit: "%",
            plot_height: 260.0,
            lines: vec![
                Line::new("checks waiting", Colour::BLUE, Stroke::Bold, curve(|trial| trial.waited)),
                Line::new("shortfall", Colour::ORANGE, Stroke::Bold, curve(|trial| trial.shortfall)),
                Line::new("shortfall accepted", Colour::ORANGE, Stroke::Dashed, accepted),
            ],
            ..Chart::default()
        };
        chart.svg().into_string() + "\n"
    }
}
