//! Reservations and concurrency permits, kept between the call that takes them and the one that
//! ends them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use driftgate::{Decision, Decisions};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::cost::Cost;
use super::reply::{self, Problem, Response};

/// The end of the lease, in milliseconds since the table was made, above 80 random bits.
/// Ids so sort by expiry, and one from another node or run matches nothing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Id(u128);

const RANDOM_BITS: u32 = 80;

impl From<Id> for String {
    fn from(id: Id) -> Self {
        format!("{:032x}", id.0)
    }
}

impl TryFrom<String> for Id {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let id = u128::from_str_radix(&text, 16);
        id.map(Self)
            .map_err(|_| "this is not the `reservation` of an earlier answer")
    }
}

pub struct Reservations {
    epoch: Instant,
    held: Mutex<BTreeMap<Id, Decisions>>,
    /// Those held, and those still being decided.
    taken: AtomicUsize,
}

/// Room for one reservation, taken before anything is charged.
pub struct Slot<'a>(&'a Reservations);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Named {
    reservation: Id,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settlement {
    reservation: Id,
    cost: Costs,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "`cost` is a whole number, or an array with one for each check"
)]
enum Costs {
    One(Cost),
    Each(Vec<Cost>),
}

impl Default for Reservations {
    fn default() -> Self {
        Self {
            epoch: Instant::now(),
            held: Mutex::default(),
            taken: AtomicUsize::new(0),
        }
    }
}

impl Reservations {
    pub fn len(&self) -> usize {
        self.taken.load(Relaxed)
    }

    pub fn slot(&self, most: usize) -> Option<Slot<'_>> {
        let before = self.taken.fetch_add(1, Relaxed);
        Some(Slot(self)).filter(|_| before < most)
    }

    /// Replaces each estimate by its actual cost.
    pub fn settle(&self, body: &[u8]) -> Result<Response, Problem> {
        let Settlement { reservation, cost } = reply::parse(body)?;
        let costs = match cost {
            Costs::One(cost) => vec![cost],
            Costs::Each(costs) => costs,
        };
        let checks = self
            .held
            .lock()
            .get(&reservation)
            .map(|decisions| decisions.len());
        if let Some(checks) = checks.filter(|&checks| checks != costs.len()) {
            let detail = format!(
                "this reservation has {checks} checks: give `cost` as an array of {checks}"
            );
            return Err(Problem::malformed(detail));
        }
        for (decision, cost) in self.take(reservation)?.into_iter().zip(costs) {
            decision.settle(cost.0);
        }
        Ok(reply::no_content())
    }

    pub fn refund(&self, body: &[u8]) -> Result<Response, Problem> {
        let Named { reservation } = reply::parse(body)?;
        self.take(reservation)?
            .into_iter()
            .for_each(Decision::refund);
        Ok(reply::no_content())
    }

    /// Frees the permits, and leaves every other charge as it is.
    pub fn release(&self, body: &[u8]) -> Result<Response, Problem> {
        let Named { reservation } = reply::parse(body)?;
        drop(self.take(reservation)?);
        Ok(reply::no_content())
    }

    /// Releases each reservation when its lease has ended. Never returns.
    pub async fn expire(&self) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let expired = {
                let mut held = self.held.lock();
                let live = held.split_off(&self.first_id_at(Duration::ZERO));
                std::mem::replace(&mut *held, live)
            };
            self.taken.fetch_sub(expired.len(), Relaxed);
        }
    }

    fn take(&self, id: Id) -> Result<Decisions, Problem> {
        let is_live = id >= self.first_id_at(Duration::ZERO);
        let decisions = is_live.then(|| self.held.lock().remove(&id)).flatten();
        let decisions = decisions.ok_or_else(|| {
            let detail = "this reservation has been ended, has outlived its lease, or was made on another node";
            Problem::not_found("unknown_reservation", detail)
        })?;
        self.taken.fetch_sub(1, Relaxed);
        Ok(decisions)
    }

    fn first_id_at(&self, from_now: Duration) -> Id {
        Id((self.epoch.elapsed() + from_now).as_millis() << RANDOM_BITS)
    }
}

impl Slot<'_> {
    pub fn id(&self, lease: Duration) -> Id {
        Id(self.0.first_id_at(lease).0 | rand::random::<u128>() >> (u128::BITS - RANDOM_BITS))
    }

    pub fn fill(self, id: Id, decisions: Decisions) {
        // The table now answers for the room that this slot gives up when dropped.
        self.0.taken.fetch_add(1, Relaxed);
        self.0.held.lock().insert(id, decisions);
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, Relaxed);
    }
}
