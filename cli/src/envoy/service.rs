//! `envoy.service.ratelimit.v3.RateLimitService`.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use driftgate::http::Answer;
use driftgate::{Charge, Decision, Limit, MAX_KEY_LEN, Node};
use envoy_types::pb::envoy::config::core::v3::HeaderValue;
use envoy_types::pb::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::rate_limit::Unit;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::{
    self, Code, DescriptorStatus,
};
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_server::RateLimitService;
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use hyper::HeaderMap;
use smallvec::SmallVec;
use tonic::{Request, Response, Status};
use xxhash_rust::xxh3::xxh3_128;

use super::build::override_policy;
use super::domains::{RateLimit, key_of, window};
use crate::serve::{Daemon, InForce, MAX_LIMITS, Policy, whole_seconds};

pub struct Service(pub Arc<Daemon>);

/// What one descriptor asks for.
struct Ask<'a> {
    /// Its place in the request.
    index: usize,
    /// `None` for a limit that Envoy sent along.
    limit: Option<&'a RateLimit>,
    policy: &'a Policy,
    key: Cow<'a, str>,
    hits: Hits,
}

#[derive(Clone, Copy)]
enum Hits {
    Charge(u64),
    /// A descriptor's own cost, of a limit that is checked first and paid afterwards.
    Owed(u64),
    CheckOnly,
    Refund(u64),
}

type Asks<'a> = SmallVec<[Ask<'a>; 2]>;

#[tonic::async_trait]
impl RateLimitService for Service {
    async fn should_rate_limit(
        &self,
        request: Request<RateLimitRequest>,
    ) -> Result<Response<RateLimitResponse>, Status> {
        let (metadata, _, request) = request.into_parts();
        let headers = metadata.into_headers();
        let in_force = self.0.in_force();
        if !in_force.tokens.may_check(&headers) {
            return Err(Status::unauthenticated(
                "send the check token as `authorization: Bearer TOKEN`",
            ));
        }
        if request.domain.is_empty() {
            return Err(Status::invalid_argument("`domain` is empty"));
        }
        if !(1..=MAX_LIMITS).contains(&request.descriptors.len()) {
            return Err(Status::invalid_argument(format!(
                "a request has 1 to {MAX_LIMITS} descriptors"
            )));
        }

        let mut response = RateLimitResponse::default();
        let asks = asks(&in_force, &request, &mut response.statuses)?;
        let decided = decide(&self.0.node, &asks, max_wait(&headers)).await;
        for (ask, decision) in &decided {
            let descriptor = &request.descriptors[ask.index];
            describe(&mut response.statuses[ask.index], ask, descriptor, decision);
        }

        let checks = decided
            .iter()
            .map(|(ask, decision)| (&*ask.policy.spec, decision));
        let http = &in_force.config.http;
        let answer = Answer::new(http, checks);
        response.set_overall_code(code(answer.is_allowed()));
        response.response_headers_to_add = client_headers(&answer);
        response.raw_body = answer.body(http.request_id(&headers)).into();
        Ok(Response::new(response))
    }
}

/// The descriptors that have a limit to keep. Gives each descriptor a status that allows it.
fn asks<'a>(
    in_force: &'a InForce,
    request: &'a RateLimitRequest,
    statuses: &mut Vec<DescriptorStatus>,
) -> Result<Asks<'a>, Status> {
    let mut asks = Asks::new();
    let mut replaced: Vec<&String> = Vec::new();
    for (index, descriptor) in request.descriptors.iter().enumerate() {
        statuses.push(DescriptorStatus::default());
        statuses[index].set_code(Code::Ok);
        let (limit, policy, key) = if descriptor.limit.is_some() {
            let (policy, key) = overridden(in_force, &request.domain, descriptor)?;
            (None, policy, key)
        } else {
            let Some((limit, key)) = in_force.domains.find(&request.domain, &descriptor.entries)
            else {
                continue;
            };
            replaced.extend(&limit.replaces);
            let Some(policy) = limit.policy.as_ref().and_then(|name| in_force.policy(name)) else {
                statuses[index].limit_remaining = u32::MAX;
                continue;
            };
            (Some(limit), policy, key)
        };
        // A client chooses the length of a header or path, and an error would let it through.
        let key = match key.len() {
            0..=MAX_KEY_LEN => key,
            _ => format!("{:032x}", xxh3_128(key.as_bytes())).into(),
        };
        let hits = hits(request, descriptor, limit);
        asks.push(Ask {
            index,
            limit,
            policy,
            key,
            hits,
        });
    }
    asks.retain(|ask| {
        !ask.limit
            .is_some_and(|limit| replaced.contains(&&limit.name))
    });
    Ok(asks)
}

fn hits(
    request: &RateLimitRequest,
    descriptor: &RateLimitDescriptor,
    limit: Option<&RateLimit>,
) -> Hits {
    let own = descriptor.hits_addend.as_ref().map(|hits| hits.value);
    let count = own.unwrap_or(request.hits_addend.max(1).into());
    let paid_afterwards = limit.map(|limit| &limit.paid_afterwards);
    if descriptor.is_negative_hits {
        Hits::Refund(count)
    } else if count == 0 {
        paid_afterwards.inspect(|flag| flag.store(true, Relaxed));
        Hits::CheckOnly
    } else if own.is_some() && paid_afterwards.is_some_and(|flag| flag.load(Relaxed)) {
        Hits::Owed(count)
    } else {
        Hits::Charge(count)
    }
}

/// Every node must know a policy, so a limit that Envoy sends along has to be declared.
fn overridden<'a>(
    in_force: &'a InForce,
    domain: &str,
    descriptor: &RateLimitDescriptor,
) -> Result<(&'a Policy, Cow<'a, str>), Status> {
    let sent = descriptor.limit.unwrap_or_default();
    let units = sent.unit_multiplier.map_or(1, |units| units.value);
    let period = Unit::try_from(sent.unit).ok().and_then(window);
    let period =
        period.ok_or_else(|| Status::invalid_argument("a descriptor's `limit` has no unit"))?;
    let limit = Limit::new(sent.requests_per_unit.into(), period * units);
    let policy = in_force.policy(&override_policy(limit)).ok_or_else(|| {
        Status::invalid_argument(format!(
            "a descriptor's `limit` cannot be honoured: add \"{limit}\" to `overrides` under [envoy]"
        ))
    })?;
    let mut parts = vec![domain];
    parts.extend(
        descriptor
            .entries
            .iter()
            .flat_map(|entry| [entry.key.as_str(), &entry.value]),
    );
    Ok((policy, key_of(&parts).into_owned().into()))
}

/// Charges all or none.
async fn decide<'a>(
    node: &Node,
    asks: &'a [Ask<'a>],
    max_wait: Duration,
) -> SmallVec<[(&'a Ask<'a>, Decision); 2]> {
    let mut decided = SmallVec::<[(&Ask, Decision); 2]>::new();
    let mut to_charge = SmallVec::<[(&Ask, u64); 2]>::new();
    for ask in asks {
        let limiter = &ask.policy.limiter;
        match ask.hits {
            Hits::Charge(cost) => to_charge.push((ask, cost)),
            Hits::CheckOnly => decided.push((ask, limiter.peek(&ask.key))),
            Hits::Refund(tokens) => {
                limiter.credit(&ask.key, tokens);
                decided.push((ask, limiter.peek_n(&ask.key, 0)));
            }
            // The work is done, so to refuse the whole cost would leave the quota unspent for good.
            Hits::Owed(cost) => {
                let left = limiter.peek(&ask.key).remaining();
                let payable = [Charge::new(limiter, &ask.key).cost(cost.min(left))];
                let paid = node.check_all_within(&payable, max_wait).await;
                if cost > left {
                    decided.push((ask, limiter.peek_n(&ask.key, cost)));
                } else {
                    decided.extend(paid.into_iter().map(|decision| (ask, decision)));
                }
            }
        }
    }

    if decided.iter().all(|(_, decision)| decision.is_allowed()) {
        let charge =
            |&(ask, cost): &(&'a Ask, u64)| Charge::new(&ask.policy.limiter, &ask.key).cost(cost);
        let charges: SmallVec<[Charge; 2]> = to_charge.iter().map(charge).collect();
        let decisions = node.check_all_within(&charges, max_wait).await;
        decided.extend(to_charge.iter().map(|&(ask, _)| ask).zip(decisions));
    } else {
        let peek = |&(ask, cost): &(&'a Ask, u64)| (ask, ask.policy.limiter.peek_n(&ask.key, cost));
        decided.extend(to_charge.iter().map(peek));
    }
    decided
}

/// Three quarters of the caller's deadline, which leaves the rest for the answer's way back.
fn max_wait(headers: &HeaderMap) -> Duration {
    let text = |name| headers.get(name)?.to_str().ok();
    let grpc = || {
        let timeout = text("grpc-timeout")?;
        let (count, unit) = timeout.split_at(timeout.len().checked_sub(1)?);
        let nanos = match unit {
            "H" => 3_600_000_000_000,
            "M" => 60_000_000_000,
            "S" => 1_000_000_000,
            "m" => 1_000_000,
            "u" => 1_000,
            "n" => 1,
            _ => return None,
        };
        Some(Duration::from_nanos(
            count.parse::<u64>().ok()?.saturating_mul(nanos),
        ))
    };
    // Envoy's router also states the deadline in a header of its own.
    let envoy = || {
        Some(Duration::from_millis(
            text("x-envoy-expected-rq-timeout-ms")?.parse().ok()?,
        ))
    };
    grpc()
        .or_else(envoy)
        .map_or(Duration::MAX, |deadline| deadline / 4 * 3)
}

fn code(allowed: bool) -> Code {
    if allowed { Code::Ok } else { Code::OverLimit }
}

fn describe(
    status: &mut DescriptorStatus,
    ask: &Ask,
    descriptor: &RateLimitDescriptor,
    decision: &Decision,
) {
    let mut current = rate_limit_response::RateLimit::default();
    if let Some(limit) = ask.limit {
        current.name.clone_from(&limit.name);
        current.requests_per_unit = limit.requests_per_unit;
        current.set_unit(limit.unit);
    } else if let Some(sent) = descriptor.limit {
        current.requests_per_unit = sent.requests_per_unit;
        (current.unit, current.unit_multiplier) = (sent.unit, sent.unit_multiplier);
    }
    status.current_limit = Some(current);
    status.set_code(code(decision.is_allowed()));
    status.shadow_over_limit = decision.is_shadow() && decision.would_refuse();
    status.limit_remaining = decision.remaining().try_into().unwrap_or(u32::MAX);
    // Envoy drops the fraction, which would send a client back too early.
    let reset = status.duration_until_reset.insert(Default::default());
    reset.seconds = whole_seconds(decision.reset())
        .try_into()
        .unwrap_or(i64::MAX);
}

fn client_headers(answer: &Answer) -> Vec<HeaderValue> {
    let mut headers = HeaderMap::new();
    answer.write_headers(&mut headers);
    let convert = |(name, value): (&hyper::header::HeaderName, &hyper::header::HeaderValue)| {
        let mut header = HeaderValue::default();
        header.key = name.as_str().to_owned();
        header.value = value.to_str().expect("an answer is ASCII").to_owned();
        header
    };
    headers.iter().map(convert).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_ends_before_the_callers_deadline() {
        for (name, value, millis) in [
            ("grpc-timeout", "20m", Some(15)),
            ("grpc-timeout", "2S", Some(1500)),
            ("grpc-timeout", "40000u", Some(30)),
            ("x-envoy-expected-rq-timeout-ms", "20", Some(15)),
            ("grpc-timeout", "", None),
            ("grpc-timeout", "soon", None),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert(name, value.parse().unwrap());
            let expected = millis.map_or(Duration::MAX, Duration::from_millis);
            assert_eq!(max_wait(&headers), expected, "{name}: {value}");
        }
    }
}
