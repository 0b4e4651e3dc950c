//! QUIC and mutual TLS settings.

use std::{error::Error, sync::Arc, time::Duration};

use aws_lc_rs::hmac;
use quinn::{
    ClientConfig, Connection, EndpointConfig, ServerConfig, TransportConfig,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};
use quinn_proto::HashedConnectionIdGenerator;
use rustls::{
    RootCertStore,
    client::{Resumption, WebPkiServerVerifier, danger::ServerCertVerifier, verify_server_name},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{ParsedCertificate, WebPkiClientVerifier},
    version::TLS13,
};

use super::{
    congestion::FlooredCubic,
    credentials::{Credentials, Identity},
};
use crate::config::{ClusterConfig, ConfigError};

/// The same in every release: versions are compared in the hello, where the error can say more.
const ALPN: &[u8] = b"driftgate";

/// The most that QUIC buffers for one connection in each direction, for streams and for datagrams.
const STREAM_BUFFER_BYTES: u32 = 2 << 20;
const DATAGRAM_BUFFER_BYTES: usize = 256 << 10;
const MAX_STREAMS: u32 = 64;

/// Handshakes that wait to be accepted, and the bytes that they may hold between them.
const MAX_INCOMING: usize = 1024;
const INCOMING_BUFFER_BYTES: u64 = 4 << 20;

/// Both sides of the handshake, made from one set of credentials.
pub(crate) struct Tls {
    pub(crate) credentials: Credentials,
    pub(super) client: ClientConfig,
    pub(super) server: ServerConfig,
    pub(super) name: ServerName<'static>,
}

impl Tls {
    /// Reads the credentials, and checks that a peer with the same settings would accept them.
    pub(crate) fn load(cluster: &ClusterConfig) -> Result<Self, ConfigError> {
        let credentials = Credentials::load(cluster)?;
        let identity = credentials.identity()?;
        let name = identity.name.clone();
        let (mut client, mut server) = configs(identity).map_err(|error| {
            ConfigError::new(format!(
                "peers would not accept this node's certificate: {error}; it must match \
                 `key_file`, be signed by `ca_file`, allow both server and client \
                 authentication, and carry the DNS name {:?}",
                name.to_str()
            ))
            .within("cluster.certificates")
        })?;
        let transport = Arc::new(transport(cluster.drift_window));
        client.transport_config(transport.clone());
        server
            .transport_config(transport)
            .max_incoming(MAX_INCOMING)
            .incoming_buffer_size_total(INCOMING_BUFFER_BYTES);
        Ok(Self {
            credentials,
            client,
            server,
            name,
        })
    }

    /// With keys that outlive a restart, the new process can tell peers at once that the
    /// connections they still hold are dead.
    pub(super) fn endpoint(&self, node_name: &str) -> EndpointConfig {
        let key = |purpose| {
            self.credentials
                .stable_key(&format!("{purpose} of {node_name}"))
        };
        let reset_key = hmac::Key::new(hmac::HMAC_SHA256, &key("reset key"));
        let id_key = u64::from_le_bytes(*key("connection ids").first_chunk().expect("32 bytes"));
        let mut config = EndpointConfig::new(Arc::new(reset_key));
        config.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(id_key)));
        config
    }

    /// TLS checks a client's issuer but not its name, and an operator's authority may also sign
    /// for other services.
    pub(super) fn names_a_member(&self, connection: &Connection) -> bool {
        let chain = connection
            .peer_identity()
            .and_then(|identity| identity.downcast::<Vec<CertificateDer>>().ok());
        let leaf = chain.as_ref().and_then(|chain| chain.first());
        leaf.and_then(|leaf| ParsedCertificate::try_from(leaf).ok())
            .is_some_and(|leaf| verify_server_name(&leaf, &self.name).is_ok())
    }
}

fn configs(identity: Identity) -> Result<(ClientConfig, ServerConfig), Box<dyn Error>> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut roots = RootCertStore::empty();
    for root in identity.roots {
        roots.add(root)?;
    }
    let roots = Arc::new(roots);
    let servers =
        WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
    let clients = WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?;

    let (leaf, issuers) = identity.chain.split_first().ok_or("it is empty")?;
    servers.verify_server_cert(leaf, issuers, &identity.name, &[], UnixTime::now())?;
    clients.verify_client_cert(leaf, issuers, UnixTime::now())?;

    let mut client = rustls::ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .with_webpki_verifier(servers)
        .with_client_auth_cert(identity.chain.clone(), identity.key.clone_key())?;
    client.alpn_protocols = vec![ALPN.to_vec()];
    // A resumed session would skip the certificate check, and so outlive a rotation.
    client.resumption = Resumption::disabled();

    let mut server = rustls::ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(clients)
        .with_single_cert(identity.chain, identity.key)?;
    server.alpn_protocols = vec![ALPN.to_vec()];
    server.send_tls13_tickets = 0;

    Ok((
        ClientConfig::new(Arc::new(QuicClientConfig::try_from(client)?)),
        ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(server)?)),
    ))
}

fn transport(drift_window: Duration) -> TransportConfig {
    // Members exchange heartbeats, so silence for a few drift windows means a dead path. A new
    // handshake then finds a healed one sooner than QUIC's backed-off probes would.
    let idle = drift_window.saturating_mul(3) + Duration::from_secs(2);
    let mut transport = TransportConfig::default();
    transport
        .max_idle_timeout(idle.try_into().ok())
        .initial_rtt(Duration::from_millis(100))
        .congestion_controller_factory(Arc::new(FlooredCubic))
        .max_concurrent_bidi_streams(0u32.into())
        .max_concurrent_uni_streams(MAX_STREAMS.into())
        .send_fairness(false)
        .send_window(STREAM_BUFFER_BYTES.into())
        .receive_window(STREAM_BUFFER_BYTES.into())
        .datagram_send_buffer_size(DATAGRAM_BUFFER_BYTES)
        .datagram_receive_buffer_size(Some(DATAGRAM_BUFFER_BYTES));
    transport
}
