//! The checks that only read the responses.

use std::time::Duration;

use driftgate::client::{Advice, Allowance};
use reqwest::StatusCode;

use super::exchange::Exchange;
use super::report::Check;

/// `Date` has whole seconds, and servers cache it for up to one more.
const DATE_TOLERANCE: Duration = Duration::from_secs(3);

/// What was seen: `Ok` if it keeps the contract.
type Seen = Result<String, String>;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Dialect {
    /// RateLimit-Limit, RateLimit-Remaining and RateLimit-Reset
    ThreeField,
    /// RateLimit and RateLimit-Policy
    Structured,
    /// X-RateLimit-Limit, X-RateLimit-Remaining and X-RateLimit-Reset
    Legacy,
}

impl Dialect {
    fn name(self) -> &'static str {
        match self {
            Self::ThreeField => "three-field",
            Self::Structured => "structured",
            Self::Legacy => "legacy",
        }
    }

    fn fields(self) -> &'static [&'static str] {
        match self {
            Self::ThreeField => &["RateLimit-Limit", "RateLimit-Remaining", "RateLimit-Reset"],
            Self::Structured => &["RateLimit", "RateLimit-Policy"],
            Self::Legacy => &[
                "X-RateLimit-Limit",
                "X-RateLimit-Remaining",
                "X-RateLimit-Reset",
            ],
        }
    }

    fn read(self, advice: &Advice) -> &[Allowance] {
        match self {
            Self::ThreeField => advice.three_field.as_slice(),
            Self::Structured => &advice.structured,
            Self::Legacy => advice.legacy.as_slice(),
        }
    }
}

/// Checks a run of responses of which only the last can be a refusal.
pub fn check(exchanges: &[Exchange], expected: &[Dialect]) -> Vec<Check> {
    let mut checks: Vec<Check> = expected
        .iter()
        .map(|&dialect| Check::new(dialect.name(), present(dialect, exchanges)))
        .collect();
    let advertised = |exchange: &Exchange| !exchange.advice.allowances().is_empty();
    checks.push(if exchanges.iter().any(advertised) {
        Check::new("consistent", consistent(exchanges))
    } else {
        Check::skipped("consistent", "there are no quota headers to compare")
    });
    checks.push(Check::new("date", date(exchanges)));
    match exchanges.last() {
        Some(refusal) if refusal.is_refusal() => checks.extend([
            Check::new("status", status(refusal)),
            Check::new("retry-after", retry_after(refusal)),
            Check::new("no-store", no_store(refusal)),
            Check::new("problem-body", problem_body(refusal)),
        ]),
        _ => checks.push(Check::skipped(
            "status",
            format!(
                "none of {} requests was refused; raise --max-requests or probe a smaller limit",
                exchanges.len()
            ),
        )),
    }
    checks
}

fn present(dialect: Dialect, exchanges: &[Exchange]) -> Seen {
    // A secondary limit or an overloaded server has no quota to advertise.
    let owes_quota = |exchange: &&Exchange| {
        !matches!(
            exchange.json()["code"].as_str(),
            Some("secondary_rate_limit" | "overloaded")
        )
    };
    let exchanges: Vec<&Exchange> = exchanges.iter().filter(owes_quota).collect();
    let faults: Vec<String> = dialect
        .fields()
        .iter()
        .filter_map(|&field| {
            let (with, without): (Vec<&Exchange>, Vec<&Exchange>) = exchanges
                .iter()
                .partition(|exchange| exchange.headers.contains_key(field));
            let first = without.first()?;
            Some(if with.is_empty() {
                format!("{field} is missing")
            } else if first.is_refusal() {
                format!("{field} is stripped from the refusal")
            } else if with.iter().all(|exchange| exchange.is_refusal()) {
                format!("{field} is stripped from allowed responses")
            } else {
                format!("{field} is missing from response {}", first.number)
            })
        })
        .collect();
    if !faults.is_empty() {
        return Err(faults.join("; "));
    }
    for exchange in &exchanges {
        let allowances = dialect.read(&exchange.advice);
        let whole = |allowance: &Allowance| allowance.limit.is_some() && allowance.reset.is_some();
        if allowances.is_empty() || !allowances.iter().all(whole) {
            let values: Vec<_> = dialect
                .fields()
                .iter()
                .flat_map(|&field| exchange.headers.get_all(field))
                .collect();
            return Err(format!(
                "malformed in response {}: {values:?}",
                exchange.number
            ));
        }
    }
    Ok(format!("well formed on all {} responses", exchanges.len()))
}

fn consistent(exchanges: &[Exchange]) -> Seen {
    for exchange in exchanges {
        agrees_with_itself(exchange)
            .map_err(|why| format!("response {}: {why}", exchange.number))?;
    }
    let admitted: Vec<&Exchange> = exchanges.iter().filter(|e| !e.is_refusal()).collect();
    let least_remaining = |exchange: &Exchange| {
        let allowances = exchange.advice.allowances().iter();
        allowances.map(|allowance| allowance.remaining).min()
    };
    if let [.., before, last] = exchanges
        && last.json()["code"] == "rate_limit_exceeded"
        && let [first, _, ..] = admitted[..]
        && let (Some(start), Some(end)) = (least_remaining(first), least_remaining(before))
        && end > 0
        && end >= start
    {
        return Err(format!(
            "Remaining never fell: it was {end} just before the refusal (is a cache in the way?)"
        ));
    }
    Ok("the fields agree with each other".to_owned())
}

fn agrees_with_itself(exchange: &Exchange) -> Result<(), String> {
    for &field in [Dialect::ThreeField, Dialect::Legacy]
        .iter()
        .flat_map(|d| d.fields())
    {
        if exchange.headers.get_all(field).iter().count() > 1 {
            return Err(format!(
                "{field} is sent twice; two tiers may both be adding it"
            ));
        }
    }
    let Advice {
        three_field,
        legacy,
        structured,
        ..
    } = &exchange.advice;
    let same = |a: &Allowance, b: &Allowance| {
        a.remaining == b.remaining && a.limit.zip(b.limit).is_none_or(|(a, b)| a == b)
    };
    for single in three_field.iter().chain(legacy) {
        let others = exchange.advice.allowances();
        if !others.iter().any(|other| same(single, other)) {
            return Err(format!(
                "one dialect says that {} remain of {}, and another does not",
                single.remaining,
                single.limit.unwrap_or_default()
            ));
        }
    }
    for (index, allowance) in structured.iter().enumerate() {
        if structured[..index].contains(allowance) {
            return Err(
                "RateLimit lists a policy twice; two tiers may both be adding it".to_owned(),
            );
        }
    }
    Ok(())
}

fn date(exchanges: &[Exchange]) -> Seen {
    for exchange in exchanges {
        let date = exchange.advice.date;
        let date = date.ok_or_else(|| format!("response {} has no valid Date", exchange.number))?;
        let round_trip = exchange.answered - exchange.started;
        let (skew, direction) = match date.duration_since(exchange.local_time) {
            Ok(ahead) => (ahead, "ahead of"),
            Err(behind) => (behind.duration().saturating_sub(round_trip), "behind"),
        };
        if skew > DATE_TOLERANCE {
            return Err(format!(
                "Date is skewed: {} s {direction} this machine's clock, which misleads clients that read times as dates",
                skew.as_secs()
            ));
        }
    }
    Ok(format!(
        "within {} s of this machine's clock",
        DATE_TOLERANCE.as_secs()
    ))
}

fn status(refusal: &Exchange) -> Seen {
    let Exchange { number, status, .. } = refusal;
    let seen = format!("request {number} got {status}");
    match *status {
        StatusCode::TOO_MANY_REQUESTS => Ok(seen),
        StatusCode::SERVICE_UNAVAILABLE if refusal.json()["code"] == "overloaded" => Ok(seen),
        _ if *number == 1 => Err(format!("{seen}; does the endpoint need credentials (-H)?")),
        _ => Err(format!(
            "{seen}, not 429; a gateway may be rewriting the refusal"
        )),
    }
}

fn retry_after(refusal: &Exchange) -> Seen {
    let is_final = refusal.json()["retryable"] == false;
    let Some(value) = refusal.headers.get("retry-after") else {
        return if is_final {
            Ok("absent, since the refusal is not retryable".to_owned())
        } else {
            Err("Retry-After is missing from the refusal".to_owned())
        };
    };
    let text = value.to_str().unwrap_or_default();
    let well_formed = text.bytes().all(|byte| byte.is_ascii_digit()) || text.ends_with("GMT");
    let Some(wait) = refusal.advice.retry_after.filter(|_| well_formed) else {
        return Err(format!("{value:?} is neither whole seconds nor a date"));
    };
    let exhausted = refusal
        .advice
        .structured
        .iter()
        .filter(|a| a.remaining == 0);
    match exhausted.filter_map(|allowance| allowance.reset).max() {
        _ if is_final => {
            Err("present, though the body says that a retry cannot succeed".to_owned())
        }
        _ if wait.is_zero() => Err(format!("{value:?} invites a retry at once")),
        Some(reset) if wait < reset => Err(format!(
            "{value:?} is before the {} s that RateLimit gives",
            reset.as_secs()
        )),
        _ => Ok(format!("{} s", wait.as_secs())),
    }
}

fn no_store(refusal: &Exchange) -> Seen {
    let mut lines = refusal.headers.get_all("cache-control").iter();
    let forbids = |line: &str| line.to_ascii_lowercase().contains("no-store");
    if lines.any(|line| line.to_str().is_ok_and(forbids)) {
        Ok("the refusal cannot be cached".to_owned())
    } else {
        Err("Cache-Control: no-store is missing from the refusal".to_owned())
    }
}

fn problem_body(refusal: &Exchange) -> Seen {
    let content_type = refusal.header("content-type").unwrap_or_default();
    if !content_type.starts_with("application/problem+json") {
        return Err(format!(
            "the type is {content_type:?}, not application/problem+json"
        ));
    }
    if refusal.to_head {
        return Ok("the type is right; HEAD has no body".to_owned());
    }
    let body = refusal.json();
    let missing: Vec<&str> = ["type", "title", "status", "code", "retryable"]
        .into_iter()
        .filter(|&member| body[member].is_null())
        .collect();
    if !missing.is_empty() {
        return Err(format!("the body lacks {}", missing.join(", ")));
    }
    if body["status"] != refusal.status.as_u16() {
        return Err(format!(
            "the body's status is not the response's {}",
            refusal.status.as_u16()
        ));
    }
    let in_header = refusal
        .header("retry-after")
        .and_then(|text| text.parse::<u64>().ok());
    match body["retry_after"].as_u64().zip(in_header) {
        Some((body, header)) if body != header => Err(format!(
            "the body says to retry after {body} s, and the header after {header} s"
        )),
        _ => Ok(format!(
            "code {:?}",
            body["code"].as_str().unwrap_or_default()
        )),
    }
}
