//! `sim`, its report, `tune` and `replay` as whole commands, and the trace readers.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use driftgate_sim::trace::{Columns, Trace};

use crate::Options;
use crate::support::cluster::policy;
use crate::support::table::{Table, judged, time};
use crate::support::timing::time_of;
use crate::support::{host, keys};

/// Nine nodes in three regions.
const FLEET: &str = r#"
region = [{ name = "us", nodes = 3 }, { name = "eu", nodes = 3 }, { name = "ap", nodes = 3 }]
link = [
    { between = ["us", "eu"], delay = "40ms" },
    { between = ["us", "ap"], delay = "75ms" },
    { between = ["eu", "ap"], delay = "110ms" },
]
"#;

const SIMULATED_PER_SECOND: f64 = 2e6;

pub fn run(options: &Options) {
    let directory = tempfile::tempdir().unwrap();
    commands(options, directory.path());
    readers(options, directory.path());
}

fn scenario(seconds: u64, limit: &str, traffic: &str) -> String {
    let policy = policy("api", limit, "");
    format!("duration = \"{seconds}s\"\n{FLEET}{policy}[[traffic]]\n{traffic}\n")
}

fn commands(options: &Options, directory: &Path) {
    let table = Table::new(
        "Whole commands, on nine nodes in three regions; `replay` on three loopback nodes.",
        &["Command", "requests", "time", "requests/s"],
    );
    let binary = host::binary();
    let row = |name: &str, requests: u64, target: bool, file: &str, arguments: &[&str]| {
        if !options.wants(name) {
            return;
        }
        fs::write(directory.join("input.toml"), file).unwrap();
        let mut command = Command::new(&binary);
        command.current_dir(directory).args(arguments);
        let taken = time_of(1, || host::output(command.arg("input.toml")));
        let rate = requests as f64 / taken.as_secs_f64();
        let mut shown = format!("{rate:.0}");
        if target {
            shown = judged(shown, rate >= SIMULATED_PER_SECOND);
        }
        table.row(name, [requests.to_string(), time(taken), shown]);
    };

    let zipf = |rate: u64| {
        format!("rate = \"{rate}/s\"\narrivals = \"poisson\"\nkeys = 10000\nzipf = 1.0")
    };
    for &seconds in options.pick(&[30][..], &[30, 300]) {
        let name = |what| format!("sim, {what}, {seconds} s");
        let hot = scenario(seconds, "1000/s", "rate = \"10000/s\"");
        row(
            &name("10× on one key"),
            seconds * 10_000,
            true,
            &hot,
            &["sim"],
        );
        let many = scenario(seconds, "100/s", &zipf(10_000));
        row(
            &name("Zipf 10,000"),
            seconds * 10_000,
            true,
            &many,
            &["sim"],
        );
    }
    let many = scenario(30, "100/s", &zipf(10_000));
    let with_report = ["sim", "--report", "report.html"];
    row(
        "sim --report, Zipf 10,000, 30 s",
        300_000,
        false,
        &many,
        &with_report,
    );
    let day = scenario(86_400, "600/min", &zipf(1));
    row("sim, a day at 1/s", 86_400, false, &day, &["sim"]);
    let steady = scenario(60, "100/s", "rate = \"80/s\"");
    row(
        "tune, 80% on one key, 60 s",
        4_800,
        false,
        &steady,
        &["tune"],
    );

    for &rows in options.pick(&[20_000][..], &[20_000, 200_000]) {
        // An hour of traffic, sent at 20,000 requests a second.
        let step = 3600.0 / rows as f64;
        fs::write(directory.join("trace.csv"), trace(&FORMATS[0], rows, step)).unwrap();
        let speed = (20_000.0 * step).to_string();
        let arguments = ["replay", "trace.csv", "--speed", &speed, "--config"];
        let file = policy("api", "600/h", "");
        row(
            "replay, paced at 20,000/s",
            rows as u64,
            false,
            &file,
            &arguments,
        );
    }
}

struct Format {
    name: &'static str,
    header: &'static str,
    row: fn(&mut String, f64, &str) -> std::fmt::Result,
}

const FORMATS: [Format; 3] = [
    Format {
        name: "CSV",
        header: "time,key,cost\n",
        row: |text, time, key| writeln!(text, "{time:.3},{key},1"),
    },
    Format {
        name: "JSON Lines",
        header: "",
        row: |text, time, key| writeln!(text, r#"{{"time":{time:.3},"key":"{key}","path":"/a"}}"#),
    },
    Format {
        name: "Combined Log Format",
        header: "",
        row: |text, time, key| {
            let [hours, minutes, seconds] = [3600, 60, 1].map(|unit| time as u64 / unit % 60);
            let date = format!("[01/Aug/2025:{hours:02}:{minutes:02}:{seconds:02} +0000]");
            writeln!(
                text,
                r#"{key} - - {date} "GET /a HTTP/1.1" 200 512 "-" "curl/8.5.0""#
            )
        },
    },
];

fn trace(format: &Format, rows: usize, step: f64) -> String {
    let mut text = format.header.to_owned();
    for (nth, key) in keys::zipf().iter().cycle().take(rows).enumerate() {
        (format.row)(&mut text, nth as f64 * step, key).unwrap();
    }
    text
}

fn readers(options: &Options, directory: &Path) {
    let table = Table::new("Reading a trace.", &["Format", "rows", "time", "MB/s"]);
    let path = directory.join("trace");
    for format in FORMATS.iter().filter(|format| options.wants(format.name)) {
        for &rows in options.pick(&[200_000][..], &[200_000, 2_000_000]) {
            let text = trace(format, rows, 0.01);
            fs::write(&path, &text).unwrap();
            let read = || {
                let trace = Trace::read(&path, &Columns::default()).unwrap();
                assert_eq!(trace.requests().len(), rows);
            };
            let taken = time_of(options.rounds(), read);
            let speed = text.len() as f64 / 1e6 / taken.as_secs_f64();
            table.row(
                format.name,
                [rows.to_string(), time(taken), format!("{speed:.0}")],
            );
        }
    }
}
