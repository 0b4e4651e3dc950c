//! The calls that decide: check, reserve, peek and batch.

use std::borrow::Cow;
use std::time::Duration;

use driftgate::http::Answer;
use driftgate::{Algorithm, Charge, Decision, Limiter, MAX_KEY_LEN, PolicySpec};
use futures_util::future::join_all;
use http_body_util::Full;
use hyper::HeaderMap;
use hyper::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use super::cost::Cost;
use super::metrics::Rejected;
use super::reply::{self, JSON, Problem, Response};
use super::reservations::{Id, Slot};
use super::{Daemon, InForce};

/// The most limits that one request is charged to.
pub const MAX_LIMITS: usize = 64;
/// The most independent checks in one batch.
const MAX_BATCH: usize = 1000;

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = r#"{"policy": "api", "key": "alice"}"#
)]
struct Written<'a> {
    #[serde(borrow)]
    policy: Cow<'a, str>,
    #[serde(borrow)]
    key: Cow<'a, str>,
    cost: Option<Cost>,
    plan: Option<String>,
}

/// One limit that a caller asked about.
struct Ask<'a> {
    spec: &'a PolicySpec,
    limiter: &'a Limiter,
    key: Cow<'a, str>,
    cost: u64,
}

type Asks<'a> = SmallVec<[Ask<'a>; 1]>;

/// One limit's part of an answer.
#[derive(Serialize)]
struct Standing<'a> {
    allowed: bool,
    policy: &'a str,
    limit: u64,
    remaining: u64,
    reset: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after: Option<u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    would_refuse: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    exempt: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    reservation: Option<Id>,
}

/// The tightest limit's standing and, if there are several, each one's.
#[derive(Serialize)]
struct Allowed<'a> {
    #[serde(flatten)]
    tightest: Standing<'a>,
    results: Vec<Standing<'a>>,
}

#[derive(Serialize)]
struct Results<'a> {
    results: Vec<Standing<'a>>,
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub daemon: &'a Daemon,
    pub in_force: &'a InForce,
    pub headers: &'a HeaderMap,
    pub body: &'a [u8],
}

impl<'a> Call<'a> {
    /// Charges all or none. A concurrency permit is always reserved: its caller must end it.
    pub async fn check(self, reserve: bool) -> Result<Response, Problem> {
        let asks = self.asks(MAX_LIMITS)?;
        let holds = reserve || asks.iter().any(Ask::takes_permit);
        let Ok(slot) = holds.then(|| self.slot()).transpose() else {
            return Ok(self.overloaded());
        };
        let charges: SmallVec<[Charge; 1]> = asks.iter().map(|ask| ask.charge(reserve)).collect();
        let decisions = self.daemon.node.check_all(&charges).await;

        let slot = slot.filter(|_| decisions.is_allowed());
        let lease = || {
            asks.iter()
                .map(|ask| ask.spec.lease.0)
                .max()
                .unwrap_or_default()
        };
        let id = slot.as_ref().map(|slot| slot.id(lease()));
        let response = self.respond(&asks, &decisions, id);
        if let Some((slot, id)) = slot.zip(id) {
            slot.fill(id, decisions);
        }
        Ok(response)
    }

    pub fn peek(self) -> Result<Response, Problem> {
        let asks = self.asks(MAX_LIMITS)?;
        let decisions: Vec<_> = asks
            .iter()
            .map(|ask| ask.limiter.peek_n(&ask.key, ask.cost))
            .collect();
        Ok(self.respond(&asks, &decisions, None))
    }

    /// Decides each check on its own, in order; those that must wait do so side by side.
    pub async fn batch(self) -> Result<Response, Problem> {
        let asks = self.asks(MAX_BATCH)?;
        let slots = asks
            .iter()
            .map(|ask| ask.takes_permit().then(|| self.slot()).transpose());
        let Ok(slots) = slots.collect::<Result<Vec<_>, _>>() else {
            return Ok(self.overloaded());
        };
        let decide = async |(ask, slot): (&Ask<'a>, Option<Slot<'_>>)| {
            let decisions = self.daemon.node.check_all(&[ask.charge(false)]).await;
            let mut standing = Standing::new(ask.spec, &decisions[0]);
            if let Some(slot) = slot.filter(|_| decisions.is_allowed()) {
                let id = slot.id(ask.spec.lease.0);
                standing.reservation = Some(id);
                slot.fill(id, decisions);
            }
            standing
        };
        let results = join_all(asks.iter().zip(slots).map(decide)).await;
        Ok(reply::json(&Results { results }))
    }

    /// Ends a reservation at no cost, or gives back tokens that a plain check took.
    pub fn refund(self) -> Result<Response, Problem> {
        let value: serde_json::Value = reply::parse(self.body)?;
        if value.get("reservation").is_some() {
            return self.daemon.reservations.refund(self.body);
        }
        let asks = self.asks(MAX_LIMITS)?;
        if asks.iter().any(Ask::takes_permit) {
            return Err(Problem::malformed(
                "a concurrency permit is given back by its `reservation`",
            ));
        }
        for ask in asks {
            ask.limiter.credit(&ask.key, ask.cost);
        }
        Ok(reply::no_content())
    }

    /// Reads one check, or an array of at most `most`.
    fn asks(self, most: usize) -> Result<Asks<'a>, Problem> {
        if !self.body.trim_ascii_start().starts_with(b"[") {
            return Ok(smallvec![self.resolve(reply::parse(self.body)?)?]);
        }
        let written: Vec<Written> = reply::parse(self.body)?;
        match written.len() {
            0 => Err(Problem::malformed("the array holds no checks")),
            count if count > most => Err(Problem::too_large(format!(
                "this call takes at most {most} checks"
            ))),
            _ => written.into_iter().map(|one| self.resolve(one)).collect(),
        }
    }

    fn resolve(self, written: Written<'a>) -> Result<Ask<'a>, Problem> {
        let Written {
            policy: name,
            key,
            cost,
            plan,
        } = written;
        if !(1..=MAX_KEY_LEN).contains(&key.len()) {
            return Err(Problem::malformed(format!(
                "a key is 1 to {MAX_KEY_LEN} bytes long"
            )));
        }
        let policy = self.in_force.policy(&name).ok_or_else(|| {
            Problem::not_found(
                "unknown_policy",
                format!("there is no policy \"{name:.256}\"; /v1/status lists them"),
            )
        })?;
        let limiter = match plan {
            None => &policy.limiter,
            Some(plan) => policy.plans.get(&plan).ok_or_else(|| {
                Problem::not_found(
                    "unknown_plan",
                    format!("policy \"{name}\" has no plan \"{plan:.256}\""),
                )
            })?,
        };
        Ok(Ask {
            spec: &policy.spec,
            limiter,
            key,
            cost: cost.map_or(1, |cost| cost.0),
        })
    }

    fn slot(self) -> Result<Slot<'a>, ()> {
        let most = self.in_force.config.serve.max_reservations;
        self.daemon.reservations.slot(most).ok_or(())
    }

    fn overloaded(self) -> Response {
        self.daemon.metrics.count(Rejected::Reservations);
        self.refusal(Answer::overloaded())
    }

    fn refusal(self, answer: Answer) -> Response {
        let request_id = self.in_force.config.http.request_id(self.headers);
        answer.into_response(request_id).map(Full::new)
    }

    fn respond(self, asks: &[Ask], decisions: &[Decision], reservation: Option<Id>) -> Response {
        let checks = || asks.iter().map(|ask| ask.spec).zip(decisions);
        let answer = Answer::new(&self.in_force.config.http, checks());
        if !answer.is_allowed() {
            return self.refusal(answer);
        }

        let standings = || checks().map(|(spec, decision)| Standing::new(spec, decision));
        let room = |(spec, decision): &(&PolicySpec, &Decision)| {
            let unadvertised = spec.secondary || decision.is_exempt() || decision.is_shadow();
            (unadvertised, decision.remaining())
        };
        let (spec, decision) = checks()
            .min_by_key(room)
            .expect("a call has at least one check");
        let tightest = Standing {
            reservation,
            ..Standing::new(spec, decision)
        };
        let body = match asks.len() {
            1 => reply::to_json(&tightest),
            _ => reply::to_json(&Allowed {
                tightest,
                results: standings().collect(),
            }),
        };
        let mut response = answer.into_response(None).map(|_| Full::new(body.into()));
        response.headers_mut().insert(CONTENT_TYPE, JSON);
        response
    }
}

impl Ask<'_> {
    fn takes_permit(&self) -> bool {
        self.spec.algorithm == Algorithm::Concurrency
    }

    fn charge(&self, reserve: bool) -> Charge<'_> {
        let charge = Charge::new(self.limiter, &self.key).cost(self.cost);
        if reserve { charge.reserve() } else { charge }
    }
}

impl<'a> Standing<'a> {
    fn new(spec: &'a PolicySpec, decision: &Decision) -> Self {
        Self {
            allowed: decision.is_allowed(),
            policy: &spec.name,
            // As in the headers, which never show more remaining than the limit.
            limit: decision.limit().max(decision.burst()),
            remaining: decision.remaining(),
            reset: whole_seconds(decision.reset()),
            retry_after: decision
                .retry_after()
                .map(|wait| whole_seconds(wait).max(1)),
            would_refuse: decision.is_shadow() && decision.would_refuse(),
            exempt: decision.is_exempt(),
            reservation: None,
        }
    }
}

/// Rounds up.
pub fn whole_seconds(duration: Duration) -> u64 {
    duration
        .as_secs()
        .saturating_add((duration.subsec_nanos() > 0).into())
}
