//! Draws a line chart as an SVG that needs no style sheet.

use maud::{Markup, html};

use super::figures::{rounded, tick};

const WIDTH: f64 = 960.0;
const MARGIN: f64 = 24.0;
const LEFT: f64 = 68.0;
const RIGHT: f64 = WIDTH - 32.0;
const TOP: f64 = 92.0;
/// Fault labels go in this many rows above the plot. Those that find no room keep their tooltip.
const LABEL_ROWS: usize = 3;
const ROW_HEIGHT: f64 = 15.0;
/// The mean width of a letter at the size of labels, since a picture cannot measure its text.
const LETTER: f64 = 6.8;

const INK: &str = "#17202e";
const FAINT_INK: &str = "#5b6678";

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Colour(&'static str);

impl Colour {
    pub const BLUE: Self = Self("#1d5fd6");
    pub const ORANGE: Self = Self("#e07b00");
    pub const GREEN: Self = Self("#0b8f6a");
    pub const RED: Self = Self("#c8322b");
    pub const GREY: Self = Self("#98a2b3");
    pub const BLACK: Self = Self(INK);

    pub fn nth(index: usize) -> Self {
        let all = [
            Self::BLUE,
            Self::ORANGE,
            Self::GREEN,
            Self("#b1519c"),
            Self("#3fa9dc"),
            Self("#7a6a00"),
        ];
        all[index % all.len()]
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stroke {
    Bold,
    Thin,
    Dashed,
    Area,
}

pub(crate) struct Line {
    /// Lines with one label share an entry in the legend.
    pub label: String,
    pub colour: Colour,
    pub stroke: Stroke,
    /// In order of x. A y that is not a number leaves a gap.
    pub points: Vec<(f64, f64)>,
}

/// A shaded span of the x axis.
#[derive(Clone)]
pub(crate) struct Band {
    pub label: String,
    pub from: f64,
    pub until: f64,
}

#[derive(Default)]
pub(crate) struct Chart {
    pub title: String,
    pub subtitle: String,
    /// The x axis runs from 0 to this.
    pub x_end: f64,
    pub x_unit: &'static str,
    /// Values above this are drawn along the top.
    pub y_cap: Option<f64>,
    pub plot_height: f64,
    pub lines: Vec<Line>,
    pub bands: Vec<Band>,
}

/// Maps values to pixels.
struct Axis {
    low: f64,
    high: f64,
    step: f64,
    pixels: (f64, f64),
}

impl Line {
    pub fn new(
        label: impl Into<String>,
        colour: Colour,
        stroke: Stroke,
        points: impl IntoIterator<Item = (f64, f64)>,
    ) -> Self {
        Self {
            label: label.into(),
            colour,
            stroke,
            points: points.into_iter().collect(),
        }
    }

    fn path(&self, x: &Axis, y: &Axis) -> String {
        let mut path = String::new();
        for run in self.points.split(|(_, y)| !y.is_finite()) {
            let (Some(first), Some(last)) = (run.first(), run.last()) else {
                continue;
            };
            let mut points: Vec<_> = run
                .iter()
                .map(|&(at, value)| (x.place(at), y.place(value)))
                .collect();
            if self.stroke == Stroke::Area {
                points.extend([last.0, first.0].map(|at| (x.place(at), y.place(0.0))));
            }
            // Starting with the first point twice draws a run of one as a dot.
            path += &format!("M{} {}", points[0].0, points[0].1);
            path.extend(points.iter().map(|(x, y)| format!("L{x} {y}")));
        }
        path
    }

    fn draw(&self, path: &str) -> Markup {
        let Colour(colour) = self.colour;
        html! {
            @match self.stroke {
                Stroke::Area => { path d=(path) fill=(colour) fill-opacity="0.22" {} }
                Stroke::Bold => { path d=(path) stroke=(colour) stroke-width="2.2" {} }
                Stroke::Thin => { path d=(path) stroke=(colour) stroke-width="1.2" stroke-opacity="0.85" {} }
                Stroke::Dashed => { path d=(path) stroke=(colour) stroke-width="1.3" stroke-dasharray="5 5" {} }
            }
        }
    }
}

impl Axis {
    /// The step is 1, 2 or 5 times a power of ten, and gives at most `steps` of them.
    fn new(low: f64, high: f64, steps: f64, pixels: (f64, f64)) -> Self {
        let high = if high > low { high } else { low + 1.0 };
        let least = (high - low) / steps;
        let power = 10_f64.powf(least.log10().floor());
        let step = [1.0, 2.0, 5.0]
            .map(|times| times * power)
            .into_iter()
            .find(|&step| step >= least);
        Self {
            low,
            high,
            step: step.unwrap_or(10.0 * power),
            pixels,
        }
    }

    fn widened_to_ticks(self) -> Self {
        Self {
            low: (self.low / self.step).floor() * self.step,
            high: (self.high / self.step).ceil() * self.step,
            ..self
        }
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        let (first, last) = ((self.low / self.step).round(), self.high / self.step + 1e-9);
        (first as i64..=last as i64).map(|index| index as f64 * self.step)
    }

    fn place(&self, value: f64) -> f64 {
        let along = ((value - self.low) / (self.high - self.low)).clamp(0.0, 1.0);
        rounded(self.pixels.0 + along * (self.pixels.1 - self.pixels.0), 1)
    }
}

impl Chart {
    pub fn svg(&self) -> Markup {
        let x = Axis::new(0.0, self.x_end, 12.0, (LEFT, RIGHT));
        let labels = self.band_labels(&x);
        let rows = labels.iter().map(|(_, _, row)| row + 1).max().unwrap_or(0);
        let top = TOP + ROW_HEIGHT * rows as f64;
        let bottom = top + self.plot_height;
        let y = self.y_axis((bottom, top));
        let height = bottom + 40.0;
        html! {
            svg xmlns="http://www.w3.org/2000/svg" viewBox={ "0 0 " (WIDTH) " " (height) } role="img"
                aria-label={ (self.title) ". " (self.subtitle) }
                font-family="system-ui, 'Segoe UI', Helvetica, Arial, sans-serif" font-size="12" fill=(FAINT_INK) {
                rect width=(WIDTH) height=(height) rx="10" fill="#fff" {}
                text x=(MARGIN) y="32" font-size="16" font-weight="600" fill=(INK) { (self.title) }
                text x=(MARGIN) y="52" font-size="13" { (self.subtitle) }
                (self.legend())
                @for band in &self.bands {
                    @let from = x.place(band.from);
                    rect x=(from) y=(top) width=(rounded(x.place(band.until) - from, 1).max(2.0)) height=(self.plot_height)
                        fill="#f2b134" fill-opacity="0.15" { title { (band.label) } }
                    path d={ "M" (from) " " (top) "V" (bottom) } stroke="#dda02a" {}
                }
                @for (label, left, row) in labels {
                    text x=(left) y=(top - 5.0 - ROW_HEIGHT * row as f64) fill="#8a5a00" { (label) }
                }
                @for value in y.ticks() {
                    path d={ "M" (LEFT) " " (y.place(value)) "H" (RIGHT) } stroke=(INK) stroke-opacity=(if value == 0.0 { 0.35 } else { 0.08 }) {}
                    text x=(LEFT - 8.0) y=(y.place(value) + 4.0) text-anchor="end" { (tick(value)) }
                }
                @for value in x.ticks() {
                    text x=(x.place(value)) y=(bottom + 20.0) text-anchor="middle" { (tick(value)) " " (self.x_unit) }
                }
                g fill="none" stroke-linejoin="round" stroke-linecap="round" {
                    @for line in &self.lines { (line.draw(&line.path(&x, &y))) }
                }
            }
        }
    }

    fn y_axis(&self, pixels: (f64, f64)) -> Axis {
        let values = || {
            self.lines
                .iter()
                .flat_map(|line| &line.points)
                .map(|point| point.1)
                .filter(|y| y.is_finite())
        };
        let high = values()
            .fold(0.0, f64::max)
            .min(self.y_cap.unwrap_or(f64::MAX));
        Axis::new(
            values().fold(0.0, f64::min),
            high * 1.02,
            self.plot_height / 32.0,
            pixels,
        )
        .widened_to_ticks()
    }

    fn legend(&self) -> Markup {
        let mut entries: Vec<(f64, &Line)> = Vec::new();
        let mut left = MARGIN;
        for line in &self.lines {
            let width = 48.0 + width_of(&line.label);
            if left + width <= WIDTH && entries.iter().all(|(_, shown)| shown.label != line.label) {
                entries.push((left, line));
                left += width;
            }
        }
        html! {
            @for (left, line) in entries {
                @let sample = if line.stroke == Stroke::Area { "v-6h22v12h-22z" } else { "h22" };
                (line.draw(&format!("M{left} 72{sample}")))
                text x=(left + 28.0) y="76" fill=(INK) { (line.label) }
            }
        }
    }

    /// The text, left edge and row of each label that has room.
    fn band_labels(&self, x: &Axis) -> Vec<(&str, f64, usize)> {
        let mut bands: Vec<_> = self.bands.iter().collect();
        bands.sort_by(|a, b| a.from.total_cmp(&b.from));
        let mut free_from = [0.0; LABEL_ROWS];
        let placed = bands.into_iter().filter_map(|band| {
            let width = width_of(&band.label);
            let left = x.place(band.from).min(WIDTH - width);
            let row = free_from.iter().position(|&free| free <= left)?;
            free_from[row] = left + width + LETTER;
            Some((band.label.as_str(), left, row))
        });
        placed.collect()
    }
}

fn width_of(text: &str) -> f64 {
    (text.chars().count() as f64 * LETTER).round()
}
