//! What Linux reports about the machine and its processes.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Once;
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The hardware, and how busy it is.
pub fn describe() -> String {
    let processor = field("/proc/cpuinfo", "model name").unwrap_or_default();
    let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let load = load.split(' ').next().unwrap_or_default();
    format!("{processor}, {} cores, load average {load}", cores())
}

fn field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let line = text.lines().find(|line| line.starts_with(name))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

/// The CPU time of every thread that this process has had.
pub fn own_cpu() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap()
}

/// The CPU time of the calling thread.
pub fn thread_cpu() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap()
}

/// Waits until this process's other threads have next to nothing to do, or for five seconds.
pub fn wait_until_quiet() {
    let step = Duration::from_millis(50);
    for _ in 0..100 {
        let before = own_cpu();
        std::thread::sleep(step);
        if own_cpu() - before < step / 20 {
            return;
        }
    }
}

/// The CPU time of the threads that another process has now.
pub fn cpu_of(pid: u32) -> Duration {
    let running = |task: std::io::Result<fs::DirEntry>| {
        let text = fs::read_to_string(task.ok()?.path().join("schedstat")).ok()?;
        Some(Duration::from_nanos(text.split(' ').next()?.parse().ok()?))
    };
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    tasks.filter_map(running).sum()
}

/// The bytes of this process that are in memory, files apart.
pub fn resident() -> f64 {
    let size = field("/proc/self/status", "RssAnon").unwrap();
    size.trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0
}

/// Runs `work`, and whatever it starts, on the `nth` core alone.
pub fn on_core<T>(nth: usize, work: impl FnOnce() -> T) -> T {
    let all = sched_getaffinity(None).unwrap();
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| all.is_set(core));
    let mut chosen = CpuSet::new();
    chosen.set(cores.cycle().nth(nth).unwrap());
    sched_setaffinity(None, &chosen).unwrap();
    let result = work();
    sched_setaffinity(None, &all).unwrap();
    result
}

/// A reading of the clock that all processes share.
pub fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap()
}

/// Builds the `driftgate` binary as a user does, and gives its path.
pub fn binary() -> PathBuf {
    static BUILD: Once = Once::new();
    BUILD.call_once(|| {
        let mut cargo = Command::new(env!("CARGO"));
        output(cargo.args(["build", "--release", "-p", "driftgate-cli"]));
    });
    driftgate_tests::binary()
}

/// What a command prints. It must succeed.
pub fn output(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{command:?}: {out}{errors}");
    out.into_owned()
}
