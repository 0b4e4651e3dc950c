//! Running nodes, reached through their HTTP API.

use std::time::Duration;

use anyhow::{Context, ensure};
use driftgate::Status;
use futures_util::future::try_join_all;
use reqwest::{Client, RequestBuilder, StatusCode, Url, redirect};
use serde::Serialize;

use super::drive::{Answer, Check, Fleet};
use super::workload::Workload;
use crate::token::Token;

/// How long a reply may take, besides the policies' `max_wait`.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Remote {
    client: Client,
    nodes: Vec<Url>,
    token: Option<Token>,
}

#[derive(Serialize)]
struct Ask<'a> {
    policy: &'a str,
    key: &'a str,
    cost: u64,
}

impl Remote {
    /// Fails unless every node takes checks and enforces the policies that it will be judged by.
    pub async fn connect(
        urls: &[String],
        token: Option<Token>,
        workload: &Workload,
    ) -> anyhow::Result<Self> {
        let max_wait = workload
            .lanes
            .iter()
            .map(|lane| lane.policy.spec().max_wait.0)
            .max();
        let remote = Self {
            // The token and the keys are for these nodes alone.
            client: Client::builder()
                .no_proxy()
                .redirect(redirect::Policy::none())
                .timeout(PATIENCE + max_wait.unwrap_or_default())
                .build()?,
            nodes: urls.iter().map(|url| base(url)).collect::<Result<_, _>>()?,
            token,
        };
        for (node, url) in urls.iter().enumerate() {
            remote
                .verify(node, workload)
                .await
                .with_context(|| format!("the node at {url}"))?;
        }
        Ok(remote)
    }

    async fn verify(&self, node: usize, workload: &Workload) -> anyhow::Result<()> {
        let reply = self
            .get(node, "v1/status")
            .send()
            .await?
            .error_for_status()?;
        let status: Status = reply
            .json()
            .await
            .context("its /v1/status is not a Driftgate node's")?;
        ensure!(status.ready, "it has not joined its cluster yet");
        for lane in &workload.lanes {
            let (name, quota) = (lane.policy.name(), lane.policy.quota());
            let theirs = status.policies.iter().find(|policy| policy.name == name);
            let theirs = theirs.with_context(|| format!("it has no policy `{name}`"))?;
            let words = |algorithm: &str, limit: &str, burst: u64, overshoot: f64| {
                format!("{algorithm} {limit}, burst {burst}, overshoot {overshoot}")
            };
            let written = words(
                &quota.algorithm().to_string(),
                &quota.limit().to_string(),
                quota.burst(),
                quota.overshoot(),
            );
            let enforced = words(
                &theirs.algorithm,
                &theirs.limit,
                theirs.burst,
                theirs.overshoot,
            );
            ensure!(
                written == enforced,
                "its policy `{name}` is {enforced}, but the file says {written}"
            );
            ensure!(
                !theirs.shadow,
                "its policy `{name}` is a shadow policy, which refuses nothing"
            );
        }
        let peek = self
            .post(node, "v1/peek", workload, 0)
            .send()
            .await?
            .status();
        ensure!(
            peek != StatusCode::UNAUTHORIZED,
            "it wants its check token in DRIFTGATE_CHECK_TOKEN"
        );
        Ok(())
    }

    fn get(&self, node: usize, path: &str) -> RequestBuilder {
        self.client.get(format!("{}{path}", self.nodes[node]))
    }

    fn post(&self, node: usize, path: &str, workload: &Workload, index: usize) -> RequestBuilder {
        let asks = workload.lanes.iter().map(|lane| {
            let charge = lane.charge(index);
            Ask {
                policy: lane.policy.name(),
                key: charge.key,
                cost: charge.cost,
            }
        });
        let request = self
            .client
            .post(format!("{}{path}", self.nodes[node]))
            .json(&asks.collect::<Vec<_>>());
        match &self.token {
            Some(token) => request.bearer_auth(token.expose()),
            None => request,
        }
    }
}

impl Fleet for Remote {
    fn check(&self, workload: &Workload, index: usize) -> Check {
        let request = self.post(workload.node(index), "v1/check", workload, index);
        // With several policies the header is that of the tightest, whichever that is.
        let one_policy = workload.lanes.len() == 1;
        Check::Pending(Box::pin(async move {
            let reply = request.send().await?;
            let (status, url) = (reply.status(), reply.url().clone());
            ensure!(
                matches!(status, StatusCode::OK | StatusCode::TOO_MANY_REQUESTS),
                "{url} answered {status}"
            );
            let remaining = reply
                .headers()
                .get("ratelimit-remaining")
                .filter(|_| one_policy);
            let remaining = remaining.and_then(|value| value.to_str().ok()?.parse().ok());
            // Only a connection whose body was read is used again.
            reply.bytes().await?;
            Ok(Answer {
                allowed: status == StatusCode::OK,
                remaining,
            })
        }))
    }

    async fn metrics(&self) -> Option<Vec<String>> {
        let text = async |node| {
            self.get(node, "metrics")
                .send()
                .await?
                .error_for_status()?
                .text()
                .await
        };
        try_join_all((0..self.nodes.len()).map(text)).await.ok()
    }
}

/// A node's address as people type it, with one slash at its end.
fn base(typed: &str) -> anyhow::Result<Url> {
    let scheme = if typed.contains("://") { "" } else { "http://" };
    let root = typed
        .trim()
        .trim_end_matches('/')
        .trim_end_matches("/v1/check");
    let url = Url::parse(&format!("{scheme}{root}/"))
        .ok()
        .filter(|url| url.scheme().starts_with("http"));
    url.with_context(|| format!("`{typed}` is not a URL such as http://127.0.0.1:8429"))
}
