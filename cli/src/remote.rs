//! A running node, as the commands that talk to one reach it.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use driftgate::Config;
use reqwest::{Client, RequestBuilder, Response, Url};
use serde_json::Value;

use crate::token::{OPERATOR_VARIABLE, Token};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(next_help_heading = "The node")]
#[group(id = "remote")]
pub struct Args {
    /// Its HTTP API [default: that of --config, or http://127.0.0.1:8429]
    #[arg(long, env = "DRIFTGATE_URL", value_parser = parse_url)]
    pub url: Option<Url>,
    /// Its Unix socket
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Its configuration, to take the address and the operator token from
    #[arg(short, long, env = "DRIFTGATE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The file that holds the operator token [or set DRIFTGATE_OPERATOR_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

pub fn parse_url(text: &str) -> anyhow::Result<Url> {
    let scheme = if text.contains("://") { "" } else { "http://" };
    Ok(format!("{scheme}{text}").parse()?)
}

pub struct Remote {
    client: Client,
    base: String,
    /// What to call it in a message.
    place: String,
    token: Option<Token>,
}

impl Remote {
    pub fn new(args: Args) -> anyhow::Result<Self> {
        let config = args
            .config
            .map(Config::load)
            .transpose()?
            .unwrap_or_default();
        let token = match &args.token_file {
            Some(file) => Some(Token::read(file)?),
            None => Token::load(
                config.serve.operator_token_file.as_deref(),
                OPERATOR_VARIABLE,
            )?,
        };

        // The token is for the node alone: not for a proxy, nor for wherever a redirect points.
        let client = Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .timeout(TIMEOUT);
        let socket = args
            .socket
            .or(config.serve.socket.clone().filter(|_| args.url.is_none()));
        if let Some(socket) = socket {
            let place = socket.display().to_string();
            let client = client.unix_socket(socket).build()?;
            return Ok(Self {
                client,
                base: "http://localhost".to_owned(),
                place,
                token,
            });
        }
        let base = match args.url {
            Some(url) => url.as_str().trim_end_matches('/').to_owned(),
            None => {
                let mut address = config.http_address().context("the node serves no HTTP")?;
                if address.ip().is_unspecified() {
                    address.set_ip(if address.is_ipv4() {
                        Ipv4Addr::LOCALHOST.into()
                    } else {
                        Ipv6Addr::LOCALHOST.into()
                    });
                }
                format!("http://{address}")
            }
        };
        Ok(Self {
            client: client.build()?,
            place: base.clone(),
            base,
            token,
        })
    }

    pub async fn get(&self, path: &str) -> anyhow::Result<Response> {
        self.send(self.client.get(format!("{}{path}", self.base)))
            .await
    }

    pub async fn operate(&self, action: &str, body: Value) -> anyhow::Result<Response> {
        if self.token.is_none() {
            bail!(
                "this needs the operator token: give --token-file or --config, or set {OPERATOR_VARIABLE}"
            );
        }
        let url = format!("{}/v1/operator/{action}", self.base);
        self.send(self.client.post(url).json(&body)).await
    }

    async fn send(&self, mut request: RequestBuilder) -> anyhow::Result<Response> {
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.expose());
        }
        let response = request.send().await.map_err(|error| {
            let error = anyhow!(error);
            anyhow!("no node answers at {}: {}", self.place, error.root_cause())
        })?;
        let status = response.status();
        if status == reqwest::StatusCode::UNAUTHORIZED {
            bail!("{} does not accept this operator token", self.place);
        } else if !status.is_success() {
            let problem: Value = response.json().await.unwrap_or_default();
            match problem["detail"].as_str() {
                Some(detail) => bail!("{}", crate::table::printable(detail)),
                None => bail!("{} answered {status}: is it a Driftgate node?", self.place),
            }
        }
        Ok(response)
    }
}
