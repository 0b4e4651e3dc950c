//! A run as one HTML page, or as one picture. Neither has a script or loads anything.
//!
//! No key appears in either, since keys can be secrets and reports get passed around.

mod chart;
mod charts;
mod figures;

use maud::{DOCTYPE, Markup, PreEscaped, html};

pub(crate) use self::chart::{Chart, Colour, Line, Stroke};
use self::charts::Charts;
pub use self::figures::{milliseconds, percent};
use crate::check::RuleReport;
use crate::compare::Row;
use crate::{Simulation, Summary};

const MOST_ROWS: usize = 30;

/// What a report is about.
#[derive(Clone, Copy)]
pub struct Report<'a> {
    /// What the reader knows the scenario as.
    pub title: &'a str,
    /// The scenario.
    pub simulation: &'a Simulation,
    /// Its run.
    pub summary: &'a Summary,
    /// The rows of a [comparison](crate::compare::compare), or none.
    pub comparison: &'a [Row],
}

impl Report<'_> {
    /// The whole report as an HTML page.
    pub fn page(&self) -> String {
        let charts = Charts::new(self.simulation, self.summary);
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                    title { (self.title) " · Driftgate simulation" }
                    style { (PreEscaped(include_str!("report/page.css"))) }
                }
                body { main {
                    (self.heading())
                    (self.tiles())
                    @for chart in charts.all() {
                        figure { (chart.svg()) }
                    }
                    (self.comparison())
                    (self.policies())
                    (self.terms())
                    (self.faults())
                } }
            }
        };
        page.into_string()
    }

    /// The first chart, admitted against the limit, as an SVG file.
    pub fn picture(&self) -> String {
        Charts::new(self.simulation, self.summary)
            .admitted()
            .svg()
            .into_string()
            + "\n"
    }

    fn heading(&self) -> Markup {
        let simulation = self.simulation;
        let settings = simulation.settings();
        let kept = self.summary.within_bound();
        html! {
            header {
                div {
                    p.kicker { "Driftgate simulation" }
                    h1 { (self.title) }
                    p.facts {
                        (simulation.nodes().len()) " nodes in " (simulation.fleet.regions.join(", "))
                        " · " (figures::seconds(simulation.duration().as_secs_f64()))
                        " · drift window " (figures::seconds(settings.drift_window.as_secs_f64()))
                        " · on partition: " (settings.on_partition)
                        " · seed " (simulation.seed)
                    }
                }
                p.verdict.broken[!kept] { @if kept { "Within the bound" } @else { "Bound broken" } }
            }
        }
    }

    fn tiles(&self) -> Markup {
        let measures = &self.summary.measures;
        let (requests, waits) = (measures.requests, measures.waits);
        let worst = measures
            .rules
            .iter()
            .rev()
            .max_by(|a, b| a.overshoot.total_cmp(&b.overshoot));
        let chatter = &self.summary.chatter;
        let tiles = [
            (
                "Admitted",
                figures::count(requests.admitted),
                format!("of {} requests", figures::count(requests.offered)),
            ),
            (
                "Overshoot",
                percent(measures.overshoot()),
                format!(
                    "the bound is {}",
                    percent(worst.map_or(0.0, |rule| rule.bound))
                ),
            ),
            (
                "Shortfall",
                percent(measures.shortfall()),
                format!("central admits {}", figures::count(requests.central)),
            ),
            (
                "Checks waiting",
                percent(waits.share),
                format!("p99 of those {}", milliseconds(waits.p99_ms)),
            ),
            (
                "Messages a request",
                format!("{:.2}", chatter.messages_per_request),
                format!("{:.0} bytes a request", chatter.bytes_per_request),
            ),
        ];
        html! {
            dl.tiles {
                @for (name, figure, detail) in tiles {
                    div { dt { (name) } dd.figure { (figure) } dd { (detail) } }
                }
            }
        }
    }

    fn comparison(&self) -> Markup {
        let about = "The same arrivals, without retries. Driftgate's row is the real protocol; the others are simple models \
                     that feel delays, partitions and absent nodes, but lose no message.";
        table(
            "Beside the alternatives",
            about,
            Row::HEADINGS,
            self.comparison.iter().map(Row::cells),
        )
    }

    fn policies(&self) -> Markup {
        let rows = self.summary.measures.rules.iter().map(RuleReport::cells);
        let about = "Central is what one ideal limiter admits of the same arrivals. Overshoot is the worst interval of any key, \
                     as a share of the burst; its bound is the dial plus what the faults may add.";
        table("Policies", about, RuleReport::HEADINGS, rows)
    }

    fn terms(&self) -> Markup {
        let rows = self.summary.bound.iter().map(|term| {
            [
                format!("{}: {}", term.policy, term.cause),
                figures::seconds(term.from),
                figures::seconds(term.until),
                figures::short(term.tokens),
            ]
        });
        let about = "In any interval a key gets at most its burst, its refill, and the terms that the interval touches.";
        table(
            "The bound, term by term",
            about,
            ["cause", "from", "until", "tokens"],
            rows,
        )
    }

    fn faults(&self) -> Markup {
        let rows = self.simulation.faults().iter().map(|fault| {
            [
                fault.label.clone(),
                figures::seconds(fault.at),
                fault.until.map_or("the end".to_owned(), figures::seconds),
            ]
        });
        table(
            "Faults",
            "These are the shaded spans in the charts.",
            ["fault", "from", "until"],
            rows,
        )
    }
}

/// Nothing, if there are no rows.
fn table<const N: usize>(
    title: &str,
    about: &str,
    headings: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
) -> Markup {
    let count = rows.len();
    html! {
        @if count > 0 {
            section {
                h2 { (title) }
                p { (about) }
                table {
                    thead { tr { @for heading in headings { th { (heading) } } } }
                    tbody { @for row in rows.take(MOST_ROWS) { tr { @for cell in row { td { (cell) } } } } }
                }
                @if count > MOST_ROWS { p { "And " (count - MOST_ROWS) " more." } }
            }
        }
    }
}
