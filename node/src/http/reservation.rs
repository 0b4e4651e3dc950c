//! Costs that a handler learns only by doing the work.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use driftgate_crdt::PolicySpec;
use parking_lot::Mutex;

use crate::Decision;

/// The estimates that a request's `reserve` rules have charged.
///
/// It is an axum extractor, and is in the request's extensions for hyper and tonic. It can be
/// moved into a response stream and settled when that ends. One that is dropped unsettled, or that
/// outlives its policy's `lease`, costs the estimate. For an exempt request it is empty.
///
/// ```
/// use driftgate::http::Reservation;
///
/// async fn complete(reservation: Reservation, prompt: String) -> String {
///     let completion = prompt.to_uppercase();
///     reservation.settle(completion.len() as u64);
///     completion
/// }
/// # let _: axum::routing::MethodRouter = axum::routing::post(complete);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Reservation(Arc<Mutex<Vec<Reserved>>>);

#[derive(Debug)]
pub(super) struct Reserved {
    pub(super) policy: Arc<PolicySpec>,
    /// What an earlier tier has charged, and keeps.
    pub(super) paid: u64,
    pub(super) decision: Decision,
}

impl Reservation {
    /// Charges `actual` in place of each open estimate. It may be more than the estimate.
    pub fn settle(&self, actual: u64) {
        self.settle_where(|_| true, actual);
    }

    /// Settles only the estimate of this policy, where a request has several.
    pub fn settle_policy(&self, policy: &str, actual: u64) {
        self.settle_where(|name| name == policy, actual);
    }

    /// Gives back each open estimate.
    pub fn refund(&self) {
        self.settle(0);
    }

    pub(super) fn add(&self, reserved: Vec<Reserved>) {
        self.0.lock().extend(reserved);
    }

    fn settle_where(&self, chosen: impl Fn(&str) -> bool, actual: u64) {
        for reserved in self
            .0
            .lock()
            .extract_if(.., |reserved| chosen(&reserved.policy.name))
        {
            reserved
                .decision
                .settle(actual.saturating_sub(reserved.paid));
        }
    }
}

impl<S: Sync> FromRequestParts<S> for Reservation {
    type Rejection = Infallible;

    async fn from_request_parts(
        parts: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, Infallible> {
        Ok(parts.extensions.get().cloned().unwrap_or_default())
    }
}
