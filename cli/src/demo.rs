//! `driftgate demo`: three real nodes, three clients, one limit, and a node that stops.

use std::fmt::Write;
use std::ops::ControlFlow;
use std::time::Duration;

use driftgate_crdt::{Limit, Policies, PolicySpec, Quota};
use driftgate_sim::check::{Report, Term};
use driftgate_sim::report::percent;
use driftgate_sim::trace::{Columns, Trace};
use tokio::runtime::Runtime;

use crate::progress::{self, note};
use crate::replay::drive::{Run, drive};
use crate::replay::judge::judge;
use crate::replay::loopback::Loopback;
use crate::replay::workload::{Route, Workload};
use crate::table::Table;
use crate::{Outcome, output};

const NODES: usize = 3;
const SECONDS: usize = 8;
const LIMIT: Limit = Limit::new(100, Duration::from_secs(1));
const STOP_AT: Duration = Duration::from_secs(SECONDS as u64 / 2);

struct Client {
    name: &'static str,
    per_second: usize,
    /// Otherwise its requests go to each node in turn.
    on_one_node: bool,
}

const CLIENTS: [Client; 3] = [
    Client {
        name: "polite",
        per_second: 40,
        on_one_node: false,
    },
    Client {
        name: "lopsided",
        per_second: 80,
        on_one_node: true,
    },
    Client {
        name: "abusive",
        per_second: 1000,
        on_one_node: false,
    },
];

pub fn run() -> anyhow::Result<Outcome> {
    let policies = Policies::new(vec![PolicySpec::new("api", LIMIT)])?;
    let workload = Workload::new(&policies, vec![traffic()?], NODES, Route::Spread);
    let quota = workload.lanes[0].policy.quota();

    let runtime = Runtime::new()?;
    note(format!("Starting {NODES} nodes on loopback…"));
    let cluster = runtime.block_on(Loopback::start(NODES, &workload, None, 1.0))?;
    note(format!(
        "Sending for {SECONDS} s; node {NODES} stops half-way…\n"
    ));

    let times: Vec<_> = workload
        .trace()
        .requests()
        .iter()
        .map(|request| request.time)
        .collect();
    let bar = progress::timed(Duration::from_secs(SECONDS as u64));
    bar.set_message(format!("{NODES} nodes"));
    let mut stopping = None;
    let run = drive(runtime.handle(), &cluster, &workload, &times, |progress| {
        bar.set_position(progress.position.as_millis() as u64);
        if progress.position >= STOP_AT && stopping.is_none() {
            bar.set_message(format!("{} nodes", NODES - 1));
            stopping = Some(runtime.spawn(cluster.stop(NODES - 1)));
        }
        ControlFlow::Continue(())
    });
    bar.finish_and_clear();
    runtime.block_on(async {
        cluster.shutdown().await;
        futures_util::future::try_join_all(stopping).await
    })?;

    let handover = Term {
        cause: "the stopped node's share changes hands".to_owned(),
        from: STOP_AT,
        until: Duration::MAX,
        tokens: (quota.burst() as f64 + quota.overshoot()) / NODES as f64,
        rate: 0.0,
    };
    let reports = CLIENTS.each_ref().map(|client| {
        judge(&workload, &run, std::slice::from_ref(&handover), |index| {
            client.sent(&workload, index)
        })
    });
    output::print(results(&workload, &run, &reports))?;
    output::print(format_args!("\n{}\n", timeline(&workload, &run)))?;
    output::print(verdict(quota, &run, &reports))?;
    Ok(if reports.iter().all(Report::within_bound) {
        Outcome::Fine
    } else {
        Outcome::Failed
    })
}

impl Client {
    fn sent(&self, workload: &Workload, index: usize) -> bool {
        workload.lanes[0].charge(index).key == self.name
    }
}

fn traffic() -> anyhow::Result<Trace> {
    let mut csv = "time,key,node\n".to_owned();
    for client in &CLIENTS {
        for number in 0..client.per_second * SECONDS {
            let node = if client.on_one_node {
                0
            } else {
                number % NODES
            };
            writeln!(
                csv,
                "{},{},{node}",
                number as f64 / client.per_second as f64,
                client.name
            )?;
        }
    }
    Ok(Trace::from_reader(
        "the demo's traffic",
        csv.as_bytes(),
        &Columns::default(),
    )?)
}

/// The most that the bound allows one client over the whole run.
fn bound(quota: &Quota, run: &Run, report: &Report) -> f64 {
    quota.burst() as f64 * (1.0 + report.rules[0].bound)
        + LIMIT.per_second() * run.length().as_secs_f64()
}

fn results(workload: &Workload, run: &Run, reports: &[Report; 3]) -> String {
    let quota = workload.lanes[0].policy.quota();
    let rows = CLIENTS.iter().zip(reports).map(|(client, report)| {
        let place = if client.on_one_node {
            "all to node 1"
        } else {
            "to all nodes"
        };
        [
            client.name.to_owned(),
            format!("{}/s, {place}", client.per_second),
            report.requests.offered.to_string(),
            report.requests.admitted.to_string(),
            report.requests.central.to_string(),
            bound(quota, run, report).floor().to_string(),
        ]
    });
    format!(
        "Each client may send {LIMIT} with a burst of {}, across {NODES} nodes and with no central store.\n\n{}",
        quota.burst(),
        Table::of_figures(
            [
                "client",
                "sends",
                "offered",
                "admitted",
                "central bucket",
                "bound"
            ],
            2,
            rows
        )
    )
}

fn timeline(workload: &Workload, run: &Run) -> String {
    let mut text = format!("{:<20}", "admitted in second");
    text.extend((1..=SECONDS).map(|second| format!("{second:>5}")));
    for client in &CLIENTS {
        let mut admitted = [0; SECONDS];
        for (index, (request, record)) in workload
            .trace()
            .requests()
            .iter()
            .zip(&run.records)
            .enumerate()
        {
            let allowed = record.answer.is_some_and(|answer| answer.allowed);
            admitted[Duration::from_nanos(request.time).as_secs() as usize] +=
                usize::from(allowed && client.sent(workload, index));
        }
        text += &format!("\n{:<20}", client.name);
        text.extend(admitted.map(|count| format!("{count:>5}")));
    }
    let column = 21 + 5 * STOP_AT.as_secs() as usize;
    text + &format!("\n{:column$}^ node {NODES} stops", "")
}

fn verdict(quota: &Quota, run: &Run, reports: &[Report; 3]) -> String {
    let kept = if reports.iter().all(Report::within_bound) {
        "Within the bound in every interval"
    } else {
        "BOUND BROKEN"
    };
    let overshoot = reports.iter().map(Report::overshoot).fold(0.0, f64::max);
    let burst = quota.burst() as f64;
    format!(
        "{kept}: the worst overshoot was {} of the burst, and the dial allows {}.\n\
         bound = burst {burst} + overshoot {} + {LIMIT} × {:.1} s + {:.0} for the stopped node's share and clock steps",
        percent(overshoot),
        percent(quota.overshoot() / burst),
        quota.overshoot(),
        run.length().as_secs_f64(),
        reports[0].rules[0].bound * burst - quota.overshoot(),
    )
}
