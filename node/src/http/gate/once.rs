//! Charging a request once, though it passes several tiers or is sent again.

use std::time::{Instant, SystemTime};

use driftgate_crdt::Algorithm;
use http::{HeaderName, HeaderValue};

use super::Permits;
use super::compiled::Compiled;
use crate::http::digest::{Digest, digest};
use crate::http::recent::Recent;
use crate::http::rules::{Bill, Line};
use crate::http::stamp::{Stamp, Stamper};
use crate::http::{RequestHead, STAMP_HEADER, StampRole, path};

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// What this node has seen lately.
#[derive(Default)]
pub(super) struct Memory {
    stamps: Recent<u8>,
    tries: Recent<Tries>,
}

/// An admitted request that had an idempotency key.
#[derive(Clone, Copy)]
struct Tries {
    cost: u64,
    free: u8,
}

/// What was taken off one request's bill.
#[derive(Default)]
pub(super) struct Waivers {
    stamp: Option<Stamp>,
    /// The lines that an earlier try paid for. Their quotas are still shown; those that an earlier
    /// tier paid for are shown by that tier.
    pub(super) repeated: Vec<Line<'static>>,
}

impl Memory {
    /// Takes what has been paid off `bill`. `None` if stamps and free retries play no part.
    #[inline]
    pub(super) fn waive(
        &self,
        compiled: &Compiled,
        request: &RequestHead<'_>,
        bill: &mut Bill<'_>,
    ) -> Option<Box<Waivers>> {
        let may_repeat = bill
            .iter()
            .any(|line| compiled.rule(line).free_retries() > 0);
        let idempotency_key = may_repeat
            .then(|| request.headers().get(IDEMPOTENCY_KEY))
            .flatten();
        if compiled.stamper.is_none() && idempotency_key.is_none() {
            return None;
        }
        Some(self.waive_paid(compiled, request, idempotency_key, bill))
    }

    #[inline(never)]
    fn waive_paid(
        &self,
        compiled: &Compiled,
        request: &RequestHead<'_>,
        idempotency_key: Option<&HeaderValue>,
        bill: &mut Bill<'_>,
    ) -> Box<Waivers> {
        let subject = digest(&[
            request.method().as_str().as_bytes(),
            path::normal(request.path()).join("/").as_bytes(),
            request.query().as_bytes(),
        ]);
        let mut waivers = Box::<Waivers>::default();
        if let Some(stamper) = &compiled.stamper {
            waivers.stamp = Some(self.waive_stamped(stamper, compiled, request, subject, bill));
        }
        if let Some(key) = idempotency_key.filter(|key| !key.is_empty()) {
            waivers.repeated = self.waive_repeated(compiled, key, subject, bill);
        }
        waivers
    }

    fn waive_stamped(
        &self,
        stamper: &Stamper,
        compiled: &Compiled,
        request: &RequestHead<'_>,
        subject: Digest,
        bill: &mut Bill<'_>,
    ) -> Stamp {
        let (http, now) = (&compiled.config.http, SystemTime::now());
        let believes = http.stamp != StampRole::Issue && request.is_from_trusted_proxy(http);
        let text = request.headers().get(STAMP_HEADER).filter(|_| believes);
        let Some(stamp) =
            text.and_then(|text| stamper.accept(text.as_bytes(), subject, now, &self.stamps))
        else {
            return stamper.blank(subject, now);
        };
        // A tier that puts a higher cost on the request charges the difference.
        bill.retain(|line| {
            let paid = stamp.paid(&compiled.target(line).spec.name, &line.key);
            line.paid = paid.unwrap_or(0);
            paid.is_none_or(|paid| paid < line.cost) || compiled.rule(line).reserves()
        });
        stamp
    }

    fn waive_repeated(
        &self,
        compiled: &Compiled,
        key: &HeaderValue,
        subject: Digest,
        bill: &mut Bill<'_>,
    ) -> Vec<Line<'static>> {
        let mut repeated = Vec::new();
        bill.retain(|line| {
            if compiled.rule(line).free_retries() == 0 {
                return true;
            }
            let policy = compiled.target(line).spec.name.as_bytes();
            line.retry = Some(digest(&[
                policy,
                line.key.as_bytes(),
                &subject,
                key.as_bytes(),
            ]));
            let mut is_free = false;
            self.change_tries(compiled, line, |tries| {
                // A request that costs more than the first did is not the same request.
                if let Some(tries) = tries.as_mut().filter(|t| t.free > 0 && line.cost <= t.cost) {
                    tries.free -= 1;
                    is_free = true;
                }
            });
            if is_free {
                repeated.push(line.clone().into_owned());
            }
            !is_free
        });
        repeated
    }

    /// Records what was paid, and gives the stamp to pass on.
    pub(super) fn conclude(
        &self,
        compiled: &Compiled,
        charged: &[Line<'_>],
        waivers: Waivers,
        allowed: bool,
        permits: Permits,
    ) -> Option<HeaderValue> {
        if !allowed {
            // A refused request is charged nothing, not even a free retry.
            for line in &waivers.repeated {
                self.change_tries(compiled, line, |tries| {
                    tries
                        .iter_mut()
                        .for_each(|tries| tries.free = tries.free.saturating_add(1));
                });
            }
            return None;
        }
        for line in charged {
            // Paying again does not renew the free retries.
            self.change_tries(compiled, line, |tries| {
                tries.get_or_insert(Tries {
                    cost: line.cost,
                    free: compiled.rule(line).free_retries(),
                });
            });
        }

        let mut stamp = waivers
            .stamp
            .filter(|_| compiled.config.http.stamp != StampRole::Accept)?;
        for line in charged.iter().chain(&waivers.repeated) {
            let policy = &compiled.target(line).spec;
            let lapses = policy.algorithm == Algorithm::Concurrency && permits == Permits::Dropped;
            if !lapses {
                stamp.record(&policy.name, &line.key, line.cost.max(line.paid));
            }
        }
        Some(compiled.stamper.as_ref()?.sign(&stamp))
    }

    fn change_tries(
        &self,
        compiled: &Compiled,
        line: &Line<'_>,
        change: impl FnOnce(&mut Option<Tries>),
    ) {
        if let Some(id) = line.retry {
            let ttl = compiled.config.http.idempotency_ttl.0;
            self.tries.update(id, Instant::now(), ttl, change);
        }
    }
}
