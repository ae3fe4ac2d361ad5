//! A certificate authority whose certificates are in files that can rotate.

use std::{fs, sync::Arc};

use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer},
    server::WebPkiClientVerifier,
};
use tempfile::TempDir;

use crate::{host::hash, server::Tls};

pub const DEFAULT_URI: &str = "spiffe://cluster.local/ns/test/sa/test";
/// Besides `localhost` and `127.0.0.1`.
pub const SERVICE_NAME: &str = "ateapi.test";

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

pub struct Identity {
    certificate: rcgen::Certificate,
    key: KeyPair,
}

impl Default for Authority {
    fn default() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, format!("CA {}", fastrand::u32(..)));
        Self(CertifiedIssuer::self_signed(params, new_key()).expect("a CA"))
    }
}

impl Authority {
    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn issue(&self) -> Identity {
        self.issue_for(DEFAULT_URI)
    }

    pub fn issue_for(&self, uri: &str) -> Identity {
        let names = ["localhost", "127.0.0.1", SERVICE_NAME].map(String::from);
        let (mut params, key) = (CertificateParams::new(names).expect("names"), new_key());
        params.subject_alt_names.push(SanType::URI(uri.try_into().expect("ASCII")));
        Identity { certificate: params.signed_by(&key, &self.0).expect("a certificate"), key }
    }

    pub fn client_config(trusted: &[&Self]) -> Arc<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(provider());
        let builder = builder.with_safe_default_protocol_versions().expect("TLS versions");
        let mut config = builder.with_root_certificates(roots(trusted)).with_no_client_auth();
        config.resumption = rustls::client::Resumption::disabled();
        Arc::new(config)
    }
}

impl Identity {
    /// The key and the chain in one PEM text.
    pub fn bundle(&self) -> String {
        self.key.serialize_pem() + &self.certificate.pem()
    }

    /// As a host's echo gives it.
    pub fn fingerprint(&self) -> u64 {
        hash(self.certificate.der())
    }

    /// TLS 1.3 only. With any `client_authorities`, it demands a client certificate.
    pub fn server_config(&self, client_authorities: &[&Authority]) -> Arc<ServerConfig> {
        let verifier = match client_authorities {
            [] => WebPkiClientVerifier::no_client_auth(),
            some => WebPkiClientVerifier::builder_with_provider(roots(some).into(), provider())
                .build()
                .expect("a verifier"),
        };
        let chain: Vec<CertificateDer> = vec![self.certificate.der().clone()];
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("TLS 1.3")
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(self.key.serialize_der().into()))
            .expect("a matching key");
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Arc::new(config)
    }

    /// For a client that shows this certificate.
    pub fn client_config(&self, trusted: &Authority) -> Arc<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(provider());
        let builder = builder.with_safe_default_protocol_versions().expect("TLS versions");
        let (chain, key) = (vec![self.certificate.der().clone()], self.key.serialize_der());
        let builder = builder.with_root_certificates(roots(&[trusted]));
        builder
            .with_client_auth_cert(chain, PrivateKeyDer::Pkcs8(key.into()))
            .expect("a key")
            .into()
    }

    pub fn server_tls(&self, client_authorities: &[&Authority]) -> Tls {
        Arc::new(Mutex::new(self.server_config(client_authorities)))
    }
}

fn new_key() -> KeyPair {
    KeyPair::generate().expect("a key")
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn roots(authorities: &[&Authority]) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities.iter().map(|authority| authority.0.der().clone()));
    roots
}

pub struct Secrets(TempDir);

impl Default for Secrets {
    fn default() -> Self {
        Self(TempDir::new().expect("a dir"))
    }
}

impl Secrets {
    /// Replaces the file in one step, as tools that rotate secrets do. Returns its path.
    pub fn put(&self, name: &str, contents: &str) -> String {
        self.put_bytes(name, contents.as_bytes())
    }

    pub fn put_bytes(&self, name: &str, contents: &[u8]) -> String {
        let (draft, path) = (self.0.path().join("draft"), self.0.path().join(name));
        fs::write(&draft, contents).and_then(|()| fs::rename(draft, &path)).expect("it is written");
        path.display().to_string()
    }
}
