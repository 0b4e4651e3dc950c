//! The status as one read-only page that reloads itself, with no script.

use driftgate::Status;
use maud::{DOCTYPE, PreEscaped, html};

use super::summary::Summary;

pub fn render(status: &Status) -> String {
    let summary = Summary::of(status);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="refresh" content="2";
                title { "Driftgate: " (summary.name) " is " (summary.state) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "Driftgate " (summary.name) " " span data-state=(summary.state) { (summary.state) } }
                p { (summary.facts) }
                @for cause in &summary.causes {
                    p role="alert" { (cause) }
                }
                @for table in &summary.tables {
                    h2 { (table.title) }
                    div {
                        table {
                            tr { @for heading in &table.headings { th { (heading) } } }
                            @for row in &table.rows {
                                tr { @for cell in row { td { (cell) } } }
                            }
                        }
                    }
                }
                footer {
                    "Keys are masked here. With the operator token, "
                    code { "driftgate status" }
                    " shows them whole."
                }
            }
        }
    };
    page.into_string()
}
