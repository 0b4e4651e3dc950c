//! Operator actions. Keys travel in bodies, so that they stay out of access logs.

use driftgate::{Error, Node};
use hyper::{HeaderMap, StatusCode};
use serde::Deserialize;
use tracing::info;

use super::reply::{self, Problem, Response};
use crate::token::Tokens;

pub type Action = fn(&Node, &[u8]) -> Result<Response, Problem>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Key {
    policy: String,
    key: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Member {
    member: String,
}

pub fn authorise(tokens: &Tokens, headers: &HeaderMap) -> Result<(), Problem> {
    if tokens.may_operate(headers) {
        Ok(())
    } else if tokens.operator.is_some() {
        Err(Problem::needs_token("operator"))
    } else {
        let detail =
            "operator actions are off: set `operator_token_file` under [serve] on this node";
        Err(Problem::new(
            StatusCode::FORBIDDEN,
            "no_operator_token",
            detail,
        ))
    }
}

pub fn inspect(node: &Node, body: &[u8]) -> Result<Response, Problem> {
    let Key { policy, key } = reply::parse(body)?;
    Ok(reply::json(&node.inspect_key(&policy, &key)?))
}

pub fn reset(node: &Node, body: &[u8]) -> Result<Response, Problem> {
    let Key { policy, key } = reply::parse(body)?;
    node.reset_key(&policy, &key)?;
    info!(policy, "an operator reset a key");
    Ok(reply::no_content())
}

pub fn forget(node: &Node, body: &[u8]) -> Result<Response, Problem> {
    let Member { member } = reply::parse(body)?;
    node.forget_member(&member)?;
    info!(member, "an operator dropped a member");
    Ok(reply::no_content())
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        match error {
            Error::UnknownPolicy { .. } => Self::not_found("unknown_policy", error.to_string()),
            _ => Self::new(StatusCode::CONFLICT, "not_possible", error.to_string()),
        }
    }
}
