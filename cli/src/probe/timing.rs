//! Tests a `Retry-After` by coming back early, and then on time.

use std::io::Write;
use std::time::Duration;

use tokio::time::sleep_until;

use super::exchange::{Endpoint, Exchange};
use super::report::Check;

const NOT_TOO_LONG: &str = "retry-not-early";
const LONG_ENOUGH: &str = "retry-on-time";

pub async fn check(
    endpoint: &mut Endpoint,
    refusal: &Exchange,
    max_wait: Duration,
) -> anyhow::Result<Vec<Check>> {
    let Some(wait) = refusal.advice.retry_after else {
        return Ok(vec![Check::skipped(
            LONG_ENOUGH,
            "there is no Retry-After to test",
        )]);
    };
    let seconds = wait.as_secs_f64();
    if wait > max_wait {
        let why = format!("Retry-After is {seconds} s, which is more than --max-wait");
        return Ok(vec![Check::skipped(LONG_ENOUGH, why)]);
    }
    // Progress is not worth failing for.
    let _ = writeln!(std::io::stderr(), "waiting {seconds} s to test Retry-After");

    // Rounding up and a fifth of jitter are fair. Admission before that is not explained by them.
    let earliest_fair = wait.mul_f64(0.8).saturating_sub(Duration::from_secs(1));
    let early_check = if wait / 2 < earliest_fair {
        sleep_until(refusal.started + wait / 2).await;
        let early = endpoint.call().await?;
        let after = early.answered - refusal.started;
        let after_seconds = after.as_secs_f64();
        if early.is_refusal() {
            let seen = format!("still refused after {after_seconds:.1} of {seconds} s");
            Check::new(NOT_TOO_LONG, Ok(seen))
        } else {
            // This request took the token that the one on time was promised.
            let early_check = if after < earliest_fair {
                let seen = format!(
                    "Retry-After is too long: it says {seconds} s, but a request was admitted after {after_seconds:.1} s"
                );
                Check::new(NOT_TOO_LONG, Err(seen))
            } else {
                Check::skipped(NOT_TOO_LONG, "the endpoint answered too slowly to tell")
            };
            let on_time = Check::new(LONG_ENOUGH, Ok(format!("admitted within {seconds} s")));
            return Ok(vec![early_check, on_time]);
        }
    } else {
        Check::new(
            NOT_TOO_LONG,
            Ok(format!("{seconds} s is too short to be much too long")),
        )
    };

    sleep_until(refusal.answered + wait).await;
    let on_time = endpoint.call().await?;
    let seen = if on_time.is_refusal() {
        Err(format!(
            "Retry-After is too short: still {} after waiting the {seconds} s (unless another client uses this key)",
            on_time.status.as_u16()
        ))
    } else {
        Ok(format!("admitted after waiting {seconds} s"))
    };
    Ok(vec![early_check, Check::new(LONG_ENOUGH, seen)])
}
