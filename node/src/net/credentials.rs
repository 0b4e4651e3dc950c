//! What a node proves its membership with: the cluster secret, or the operator's certificates.

use std::path::Path;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ED25519,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject};

use crate::config::{
    Certificates, ClusterConfig, ConfigError, DEFAULT_CERT_NAME, SECRET_VARIABLE, Secret,
    derive_key, read_text,
};

/// The credentials as they stand on disk. Comparing two loads shows a rotation.
#[derive(PartialEq)]
pub(crate) enum Credentials {
    /// The first secret signs, and all of them are trusted.
    Secrets(Vec<Secret>),
    Certificates(Identity),
}

/// One side of a mutual TLS handshake.
#[derive(PartialEq)]
pub(crate) struct Identity {
    pub(super) roots: Vec<CertificateDer<'static>>,
    pub(super) chain: Vec<CertificateDer<'static>>,
    pub(super) key: PrivateKeyDer<'static>,
    /// The name that every member's certificate carries.
    pub(super) name: ServerName<'static>,
}

impl Credentials {
    pub(crate) fn load(cluster: &ClusterConfig) -> Result<Self, ConfigError> {
        if let Some(files) = &cluster.certificates {
            return Identity::read(files).map(Self::Certificates);
        }
        let secrets = if !cluster.secrets.is_empty() {
            cluster.secrets.clone()
        } else if let Some(path) = &cluster.secret_file {
            Secret::parse_list(&read_text(path)?, &path.display().to_string())?
        } else if let Ok(text) = std::env::var(SECRET_VARIABLE)
            && !text.is_empty()
        {
            Secret::parse_list(&text, SECRET_VARIABLE)?
        } else {
            return Err(ConfigError::new(format!(
                "a cluster needs a secret: run `driftgate keygen > cluster.key` and set \
                 `secret_file = \"cluster.key\"` in [cluster], or set {SECRET_VARIABLE}"
            )));
        };
        Ok(Self::Secrets(secrets))
    }

    pub(super) fn identity(&self) -> Result<Identity, ConfigError> {
        match self {
            Self::Secrets(secrets) => Identity::issue(secrets).map_err(|error| {
                ConfigError::new(format!("cannot issue this node's certificate: {error}"))
            }),
            Self::Certificates(identity) => Ok(Identity {
                roots: identity.roots.clone(),
                chain: identity.chain.clone(),
                key: identity.key.clone_key(),
                name: identity.name.clone(),
            }),
        }
    }

    /// A private key for `purpose` that is the same after a restart.
    pub(super) fn stable_key(&self, purpose: &str) -> [u8; 32] {
        match self {
            Self::Secrets(secrets) => secrets[0].derive(purpose),
            Self::Certificates(identity) => derive_key(identity.key.secret_der(), purpose),
        }
    }

    /// What to tell the operator when a handshake fails on one side's certificate.
    pub(super) fn mismatch(&self) -> &'static str {
        match self {
            Self::Secrets(_) => {
                "the two nodes do not have the same cluster secret; \
                 compare their `secret_file` or DRIFTGATE_SECRET"
            }
            Self::Certificates(_) => {
                "one node does not accept the other's certificate; \
                 compare their `ca_file` and `name`, and check the expiry dates"
            }
        }
    }
}

impl Identity {
    fn read(files: &Certificates) -> Result<Self, ConfigError> {
        let key = PrivateKeyDer::from_pem_slice(read_pem(&files.key_file)?.as_bytes())
            .map_err(|error| pem_error(&files.key_file, "private key", error))?;
        Ok(Self {
            roots: read_certificates(&files.ca_file)?,
            chain: read_certificates(&files.cert_file)?,
            key,
            name: files.name.clone().try_into().map_err(|_| {
                ConfigError::new(format!("{:?} is not a DNS name", files.name))
                    .within("cluster.certificates.name")
            })?,
        })
    }

    /// Every node derives the same authority from a secret, and signs a fresh key of its own.
    fn issue(secrets: &[Secret]) -> Result<Self, rcgen::Error> {
        let authorities = secrets
            .iter()
            .map(authority)
            .collect::<Result<Vec<_>, _>>()?;
        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let certificate =
            timeless(vec![DEFAULT_CERT_NAME.to_owned()])?.signed_by(&key, &authorities[0])?;
        Ok(Self {
            roots: authorities.iter().map(|ca| ca.der().clone()).collect(),
            chain: vec![certificate.der().clone()],
            key: PrivateKeyDer::Pkcs8(key.serialize_der().into()),
            name: DEFAULT_CERT_NAME.try_into().expect("a valid DNS name"),
        })
    }
}

fn authority(secret: &Secret) -> Result<CertifiedIssuer<'static, KeyPair>, rcgen::Error> {
    let seed = secret.derive("certificate authority");
    let pkcs8 = aws_lc_rs::signature::Ed25519KeyPair::from_seed_unchecked(&seed)
        .ok()
        .and_then(|pair| pair.to_pkcs8v1().ok())
        .ok_or(rcgen::Error::CouldNotParseKeyPair)?;
    let key = KeyPair::from_pkcs8_der_and_sign_algo(&pkcs8.as_ref().into(), &PKCS_ED25519)?;
    let mut params = timeless(Vec::new())?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params
        .distinguished_name
        .push(DnType::CommonName, "Driftgate cluster");
    CertifiedIssuer::self_signed(params, key)
}

/// The secret is what grants membership, so no wall clock, however wrong, may take it away.
fn timeless(names: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(names)?;
    params.not_before = rcgen::date_time_ymd(1970, 1, 1);
    params.not_after = rcgen::date_time_ymd(9999, 1, 1);
    Ok(params)
}

fn read_pem(path: &Path) -> Result<String, ConfigError> {
    Ok(read_text(path)?.trim_start_matches('\u{feff}').to_owned())
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    CertificateDer::pem_slice_iter(read_pem(path)?.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .and_then(|certificates| match certificates.is_empty() {
            true => Err(rustls::pki_types::pem::Error::NoItemsFound),
            false => Ok(certificates),
        })
        .map_err(|error| pem_error(path, "certificate", error))
}

fn pem_error(path: &Path, wanted: &str, error: impl std::fmt::Display) -> ConfigError {
    ConfigError::new(format!("expected a {wanted} in PEM format: {error}")).within(path.display())
}
