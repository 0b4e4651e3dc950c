//! The bearer tokens that guard the daemon.

use std::path::Path;

use anyhow::{Context, ensure};
use driftgate::ServeConfig;
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HeaderName};
use subtle::ConstantTimeEq;

pub const OPERATOR_VARIABLE: &str = "DRIFTGATE_OPERATOR_TOKEN";
const MIN_TOKEN_LEN: usize = 16;

/// Carries the token where `Authorization` is the client's, as in forward-auth.
const TOKEN_HEADER: HeaderName = HeaderName::from_static("driftgate-token");

pub struct Tokens {
    pub operator: Option<Token>,
    pub check: Option<Token>,
}

pub struct Token(String);

impl Tokens {
    pub fn load(config: &ServeConfig) -> anyhow::Result<Self> {
        let operator = Token::load(config.operator_token_file.as_deref(), OPERATOR_VARIABLE)?;
        let check = Token::load(config.check_token_file.as_deref(), "DRIFTGATE_CHECK_TOKEN")?;
        ensure!(
            operator
                .as_ref()
                .zip(check.as_ref())
                .is_none_or(|(one, other)| one.0 != other.0),
            "the check token must differ from the operator token, or every caller could reset keys"
        );
        Ok(Self { operator, check })
    }

    pub fn may_check(&self, headers: &HeaderMap) -> bool {
        self.check.as_ref().is_none_or(|token| token.is_in(headers))
    }

    pub fn may_operate(&self, headers: &HeaderMap) -> bool {
        self.operator
            .as_ref()
            .is_some_and(|token| token.is_in(headers))
    }

    /// Whether there is an operator token, and the request has a token that the node does not know.
    pub fn is_wrong_operator(&self, headers: &HeaderMap) -> bool {
        let mut known = self.operator.iter().chain(&self.check);
        self.operator.is_some()
            && offered(headers).is_some()
            && !known.any(|token| token.is_in(headers))
    }
}

impl Token {
    /// The token in the environment's `variable`, or else in `file`.
    pub fn load(file: Option<&Path>, variable: &str) -> anyhow::Result<Option<Self>> {
        match std::env::var(variable) {
            Ok(text) => Self::parse(&text).context(variable.to_owned()).map(Some),
            Err(_) => file.map(Self::read).transpose(),
        }
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(path)
            .with_context(|| format!("cannot read the token in {}", path.display()))?;
        Self::parse(&text).with_context(|| path.display().to_string())
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        ensure!(
            text.len() >= MIN_TOKEN_LEN && text.bytes().all(|byte| byte.is_ascii_graphic()),
            "a token is one word of at least {MIN_TOKEN_LEN} ASCII characters; `driftgate keygen` prints one"
        );
        Ok(Self(text.to_owned()))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    fn is_in(&self, headers: &HeaderMap) -> bool {
        offered(headers).is_some_and(|token| token.ct_eq(self.0.as_bytes()).into())
    }
}

fn offered(headers: &HeaderMap) -> Option<&[u8]> {
    let bearer = || {
        let (scheme, token) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked(7)?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(token)
    };
    headers
        .get(TOKEN_HEADER)
        .map(|token| token.as_bytes())
        .or_else(bearer)
}
