//! `driftgate probe`: checks an endpoint's rate-limit contract from outside.

mod exchange;
mod headers;
mod report;
mod timing;

use anyhow::Context;
use driftgate::Span;
use reqwest::header::{HeaderName, HeaderValue};
use reqwest::{Method, Url};

use self::exchange::Endpoint;
use self::headers::Dialect;
use self::report::Report;
use crate::{Outcome, output};

/// Requests kept back for timing `Retry-After`: one early, one on time.
const TIMING_REQUESTS: u32 = 2;

/// Uses up a quota, then checks the headers, the refusal and its Retry-After.
///
/// The requests are real and are sent one at a time. Probe an endpoint that is safe to call, with
/// a key that nobody else is using and a limit that --max-requests can reach.
#[derive(clap::Args)]
pub struct Args {
    /// The endpoint, as its clients reach it
    url: Url,
    /// The method [default: GET, or POST with --data]
    #[arg(short = 'X', long)]
    method: Option<Method>,
    /// A request header, such as "X-Api-Key: test"; may be repeated
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE", value_parser = parse_header)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// The request body
    #[arg(short, long, value_name = "BODY")]
    data: Option<String>,
    /// Send no more requests than this
    #[arg(long, default_value_t = 30, value_name = "N", value_parser = clap::value_parser!(u32).range(3..=100_000))]
    max_requests: u32,
    /// Do not test a Retry-After that is longer than this
    #[arg(long, default_value = "70s", value_name = "DURATION")]
    max_wait: Span,
    /// The header dialects that the endpoint should send
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "three-field,structured",
        value_name = "DIALECTS"
    )]
    expect: Vec<Dialect>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: Args) -> anyhow::Result<Outcome> {
    let mut endpoint = Endpoint::new(&args)?;
    let mut exchanges = Vec::new();
    while endpoint.sent() < args.max_requests - TIMING_REQUESTS {
        let exchange = endpoint.call().await?;
        let refused = exchange.is_refusal();
        exchanges.push(exchange);
        if refused {
            break;
        }
    }

    let mut checks = headers::check(&exchanges, &args.expect);
    if let Some(refusal) = exchanges.last().filter(|last| last.is_refusal()) {
        checks.extend(timing::check(&mut endpoint, refusal, args.max_wait.0).await?);
    }

    let report = Report {
        requests: endpoint.sent(),
        max_requests: args.max_requests,
        checks,
    };
    if args.json {
        output::print(serde_json::to_string_pretty(&report)?)?;
    } else {
        output::print(&report)?;
    }
    Ok(if report.failures() == 0 {
        Outcome::Fine
    } else {
        Outcome::Failed
    })
}

fn parse_header(text: &str) -> anyhow::Result<(HeaderName, HeaderValue)> {
    let (name, value) = text
        .split_once(':')
        .context("write it as \"Name: value\"")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}
