//! The cluster secret.

use std::fmt;

use aws_lc_rs::hkdf;
use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};

use super::ConfigError;

/// The environment variable that holds the secret.
pub(crate) const SECRET_VARIABLE: &str = "DRIFTGATE_SECRET";

const MIN_LENGTH: usize = 32;

/// The secret that the nodes of one cluster share. Whoever has it can join the cluster.
///
/// It is a random word of at least 32 characters, and `Debug` does not show it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// Draws a new 256-bit secret from the operating system.
    pub fn generate() -> Self {
        let mut bytes = [0; 32];
        aws_lc_rs::rand::fill(&mut bytes).expect("the operating system has randomness");
        Self(URL_SAFE_NO_PAD.encode(bytes))
    }

    /// The secret as it is written in a `secret_file`.
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Reads one or more secrets, separated by white space. `origin` names the text in errors.
    pub(crate) fn parse_list(text: &str, origin: &str) -> Result<Vec<Self>, ConfigError> {
        let mut secrets = Vec::new();
        for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            if line.trim_start().starts_with('#') {
                continue;
            }
            for word in line.split_whitespace() {
                let placed = |error: ConfigError| error.within(origin).on_line(index + 1);
                secrets.push(word.parse().map_err(placed)?);
            }
        }
        if secrets.is_empty() {
            let message = "there is no secret in it; write one with `driftgate keygen`";
            return Err(ConfigError::new(message).within(origin));
        }
        Ok(secrets)
    }

    /// A key for one `purpose`, which reveals neither the secret nor any other purpose's key.
    pub(crate) fn derive(&self, purpose: &str) -> [u8; 32] {
        derive_key(self.0.as_bytes(), purpose)
    }
}

/// HKDF-SHA256 of `material`.
pub(crate) fn derive_key(material: &[u8], purpose: &str) -> [u8; 32] {
    let mut key = [0; 32];
    hkdf::Salt::new(hkdf::HKDF_SHA256, b"driftgate")
        .extract(material)
        .expand(&[purpose.as_bytes()], hkdf::HKDF_SHA256)
        .and_then(|output| output.fill(&mut key))
        .expect("the key is as long as the hash");
    key
}

impl std::str::FromStr for Secret {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let word = text.trim();
        if word.len() < MIN_LENGTH || !word.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(ConfigError::new(format!(
                "a secret is one word of at least {MIN_LENGTH} ASCII characters; \
                 make one with `driftgate keygen`"
            )));
        }
        Ok(Self(word.to_owned()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
