//! When each request is sent: dead time is skipped, and the rest is sped up.

use std::fmt;
use std::time::Duration;

use driftgate_crdt::{Algorithm, Quota};
use indicatif::HumanDuration;

use super::workload::Workload;

/// With no speed given, a replay aims to take at most this long.
const PATIENCE: Duration = Duration::from_secs(60);
/// Unless a whole burst would then come back faster than timers and loopback can resolve,
const SHORTEST_CYCLE: Duration = Duration::from_millis(20);
/// or the mean load would be a benchmark of this machine.
const MOST_REQUESTS_A_SECOND: f64 = 20_000.0;

pub struct Pace {
    /// When to send each request, in nanoseconds from the start of the replay.
    pub times: Vec<u64>,
    pub speed: f64,
    /// The trace's time that is left out.
    skipped: Duration,
}

pub fn parse_speed(text: &str) -> Result<f64, String> {
    let speed = text.trim_end_matches(['x', '×']).parse().ok();
    speed
        .filter(|speed| (0.01..=1e6).contains(speed))
        .ok_or("expected a number from 0.01 to 1000000".into())
}

impl Pace {
    pub fn plan(workload: &Workload, keep_gaps: bool, speed: Option<f64>) -> Self {
        let requests = workload.trace().requests();
        let mut times = if keep_gaps {
            requests.iter().map(|request| request.time).collect()
        } else {
            without_dead_time(workload)
        };
        let length = Duration::from_nanos(times[times.len() - 1]);
        let speed = speed.unwrap_or_else(|| default_speed(workload, length));
        for time in &mut times {
            *time = (*time as f64 / speed) as u64;
        }
        Self {
            times,
            speed,
            skipped: workload.trace().span() - length,
        }
    }

    pub fn length(&self) -> Duration {
        Duration::from_nanos(self.times[self.times.len() - 1])
    }
}

impl fmt::Display for Pace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}× speed", self.speed)?;
        if self.skipped >= Duration::from_secs(1) {
            write!(
                f,
                ", skipping {} in which every bucket is full",
                HumanDuration(self.skipped)
            )?;
        }
        Ok(())
    }
}

/// The trace's times, with each gap cut short at the point when every bucket and every node's
/// share of it must be full again. No decision can depend on how much longer the gap lasts.
fn without_dead_time(workload: &Workload) -> Vec<u64> {
    let mut full_at: Vec<_> = workload
        .lanes
        .iter()
        .map(|lane| vec![0; lane.trace.keys().len()])
        .collect();
    let (mut all_full_at, mut skipped) = (0_u64, 0);
    // Cutting whole windows keeps each request's place in its own.
    let window = fixed_windows(workload).max().unwrap_or(1);
    let requests = workload.trace().requests().iter().enumerate();
    let times = requests.map(|(index, request)| {
        let now = request.time;
        skipped += now.saturating_sub(all_full_at) / window * window;
        all_full_at = all_full_at.max(now);
        for (lane, full_at) in workload.lanes.iter().zip(&mut full_at) {
            let charge = lane.charge(index);
            let Some(quota) = charge.quota else { continue };
            let full_at: &mut u64 = &mut full_at[lane.trace.requests()[index].key as usize];
            // One node's share refills at its part of the rate.
            let tokens = charge.cost as f64 * workload.nodes as f64;
            let after_this = (*full_at)
                .max(now)
                .saturating_add(return_time(quota, tokens));
            *full_at = after_this.min(now.saturating_add(cycle(quota)));
            all_full_at = all_full_at.max(*full_at);
        }
        now - skipped
    });
    times.collect()
}

fn fixed_windows(workload: &Workload) -> impl Iterator<Item = u64> {
    let quotas = workload.lanes.iter().map(|lane| lane.policy.quota());
    let fixed = quotas.filter(|quota| quota.algorithm() == Algorithm::FixedWindow);
    fixed.map(|quota| quota.limit().period.as_nanos() as u64)
}

/// The nanoseconds until `tokens` that were spent are back.
fn return_time(quota: &Quota, tokens: f64) -> u64 {
    let limit = quota.limit();
    let periods = if quota.algorithm().is_bucket() {
        tokens / limit.count.max(1) as f64
    } else {
        1.0
    };
    (limit.period.as_nanos() as f64 * periods).ceil() as u64
}

/// The nanoseconds until a key that spent all it could is full.
fn cycle(quota: &Quota) -> u64 {
    return_time(quota, quota.burst() as f64 + quota.overshoot())
}

/// The least time in which any of the policies gets a whole burst back.
pub fn shortest_cycle(workload: &Workload) -> Duration {
    let cycles = workload.lanes.iter().map(|lane| cycle(lane.policy.quota()));
    Duration::from_nanos(cycles.min().unwrap_or(u64::MAX))
}

/// The lowest of 1, 2, 5, 10, 20, … that is fast enough, or the highest that is faithful.
fn default_speed(workload: &Workload, length: Duration) -> f64 {
    let rate = workload.trace().requests().len() as f64 / length.as_secs_f64();
    let faithful = |&speed: &f64| {
        shortest_cycle(workload).div_f64(speed) >= SHORTEST_CYCLE
            && rate * speed <= MOST_REQUESTS_A_SECOND
            && workload.sped_up(speed).is_ok()
    };
    let speeds = (0..6).flat_map(|power| [2.0, 5.0, 10.0].map(|step| step * 10_f64.powi(power)));
    let mut chosen = 1.0;
    for speed in speeds.filter(faithful) {
        if length.div_f64(chosen) <= PATIENCE {
            break;
        }
        chosen = speed;
    }
    chosen
}

#[cfg(test)]
mod tests {
    use driftgate::Config;
    use driftgate_crdt::Policies;
    use driftgate_sim::trace::{Columns, Trace};

    use super::super::workload::Route;
    use super::*;

    fn workload(policy: &str, seconds: impl IntoIterator<Item = u32>) -> Workload {
        let config = Config::parse(&format!("[[policy]]\nname = 'api'\n{policy}")).unwrap();
        let rows: String = seconds
            .into_iter()
            .map(|time| format!("{time}\n"))
            .collect();
        let trace =
            Trace::from_reader("t", format!("time\n{rows}").as_bytes(), &Columns::default());
        Workload::new(
            &Policies::new(config.policies).unwrap(),
            vec![trace.unwrap()],
            3,
            Route::Spread,
        )
    }

    fn seconds(pace: &Pace) -> Vec<f64> {
        pace.times.iter().map(|&time| time as f64 / 1e9).collect()
    }

    #[test]
    fn a_gap_ends_once_every_share_is_full() {
        let trace = workload(
            "limit = '10/10s'",
            [50, 51, 1000, 1000, 1000, 1000, 1000, 9000],
        );
        assert_eq!(
            seconds(&Pace::plan(&trace, false, Some(1.0))),
            [0.0, 1.0, 6.0, 6.0, 6.0, 6.0, 6.0, 17.0]
        );
        assert_eq!(Pace::plan(&trace, true, Some(10.0)).length().as_secs(), 900);
    }

    #[test]
    fn a_gap_loses_only_whole_fixed_windows() {
        let trace = workload("limit = '10/min'\nalgorithm = 'fixed-window'", [5, 3610]);
        assert_eq!(seconds(&Pace::plan(&trace, false, Some(1.0))), [5.0, 70.0]);
    }

    #[test]
    fn a_busy_day_takes_under_a_minute_and_a_short_trace_its_own_time() {
        let day = Pace::plan(&workload("limit = '10/min'", 0..86_400), false, None);
        assert_eq!((day.speed, day.length().as_secs()), (2000.0, 43));
        assert_eq!(
            Pace::plan(&workload("limit = '10/min'", 0..50), false, None).speed,
            1.0
        );
    }

    #[test]
    fn the_default_speed_leaves_a_bucket_time_that_timers_can_resolve() {
        assert_eq!(
            Pace::plan(&workload("limit = '1/s'", 0..86_400), false, None).speed,
            50.0
        );
    }

    #[test]
    fn speeding_up_scales_every_rate_and_no_burst() {
        let policy =
            "limit = '100/s'\noverrides = { big = '500/s', slow = { limit = '6/min', burst = 2 } }";
        let faster = workload(policy, [0]).sped_up(5000.0).unwrap();
        for (key, rate, burst) in [
            ("any", 500_000.0, 100),
            ("big", 2_500_000.0, 500),
            ("slow", 500.0, 2),
        ] {
            let quota = faster.lanes[0].policy.quota_for(key).unwrap();
            assert_eq!(
                (quota.limit().per_second().round(), quota.burst()),
                (rate, burst)
            );
        }
    }
}
