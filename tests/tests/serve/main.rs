//! `driftgate serve` as its callers, its gateways and its operators see it.

mod api;
mod deploy;
mod envoy;
mod gateways;
mod limits;
mod observability;
mod openapi;
mod operator;
mod reload;
mod support;
