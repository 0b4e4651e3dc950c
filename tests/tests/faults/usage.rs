//! Throughput and resources over a run.

use std::{fmt, fs, time::Duration};

use driftgate_tests::Daemon;

use crate::{fleet::Fleet, load::Load};

const MOST_ROWS: usize = 30;

/// The most that any node uses, after the cluster has recovered from a fault.
struct Sample {
    at: Duration,
    after: String,
    answered: u64,
    memory_kib: u64,
    threads: u64,
    tasks: u64,
    descriptors: u64,
}

#[derive(Default)]
pub struct Usage(Vec<Sample>);

impl Usage {
    pub fn sample(&mut self, after: &str, fleet: &Fleet, load: &Load) {
        let most = |measure: &dyn Fn(&Daemon) -> Option<u64>| {
            let nodes = fleet.cluster.nodes.iter();
            nodes.filter_map(measure).max().unwrap_or(0)
        };
        self.0.push(Sample {
            at: fleet.elapsed(),
            after: after.to_owned(),
            answered: load.answered(),
            memory_kib: most(&|node| process_status(node, "VmRSS:")),
            threads: most(&|node| process_status(node, "Threads:")),
            tasks: most(&|node| node.metric("driftgate_tasks").map(|tasks| tasks as u64)),
            descriptors: most(&|node| {
                let open = fs::read_dir(format!("/proc/{}/fd", node.pid()?));
                Some(open.ok()?.count() as u64)
            }),
        });
    }

    /// Nothing that the faults make piles up.
    pub fn assert_level(&self) {
        let (first, last) = (&self.0[0], &self.0[self.0.len() - 1]);
        assert!(last.memory_kib <= first.memory_kib + (32 << 10), "{self}");
        assert!(last.threads <= first.threads + 8, "{self}");
        assert!(last.tasks <= first.tasks * 3, "{self}");
        assert!(last.descriptors <= first.descriptors + 16, "{self}");
    }
}

/// `None` where there is no `/proc`.
fn process_status(node: &Daemon, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", node.pid()?)).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    value.split_whitespace().next()?.parse().ok()
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "  time  after            checks/s  memory  threads  tasks  descriptors"
        )?;
        let mut before = &self.0[0];
        for sample in self.0.iter().step_by(self.0.len().div_ceil(MOST_ROWS)) {
            let seconds = (sample.at - before.at).as_secs_f64().max(1e-3);
            writeln!(
                f,
                "{:>5}s  {:<16} {:>8.0} {:>4} MiB {:>7} {:>6} {:>12}",
                sample.at.as_secs(),
                sample.after,
                (sample.answered - before.answered) as f64 / seconds,
                sample.memory_kib >> 10,
                sample.threads,
                sample.tasks,
                sample.descriptors,
            )?;
            before = sample;
        }
        Ok(())
    }
}
