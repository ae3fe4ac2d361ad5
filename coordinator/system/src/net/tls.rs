//! This module builds rustls configs from PEM files that may be replaced while Rouse runs.
//! [`client`] is for a `Dialer`, and [`server`] is for the coordinator's gRPC port. Each error
//! names the flag and the file that caused it.

use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
    sign::CertifiedKey,
};

use super::{FlagFile, Rotating, any_name::AnyNameVerifier};

/// Returns the cryptography that Rouse's TLS configs use, which is aws-lc-rs.
pub(super) fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

/// Returns random bytes that nobody can guess, from the same source as the keys of TLS.
pub fn random_bytes<const COUNT: usize>() -> anyhow::Result<[u8; COUNT]> {
    let mut bytes = [0; COUNT];
    let filled = provider().secure_random.fill(&mut bytes);
    anyhow::ensure!(filled.is_ok(), "the system has no source of random numbers");
    Ok(bytes)
}

/// A certificate chain and its key, which may share one file.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The PEM file that holds the certificate chain.
    pub cert: FlagFile,
    /// The PEM file that holds the private key.
    pub key: FlagFile,
}

impl Identity {
    /// Returns the identity that a pair of optional flags names, or `None` without `cert`. Without
    /// `key`, the key is expected in the certificate's file.
    pub fn given(cert: Option<FlagFile>, key: Option<FlagFile>) -> Option<Self> {
        cert.map(|cert| Self { key: key.unwrap_or_else(|| cert.clone()), cert })
    }

    /// Reads the chain and the key, and checks that the key belongs to the certificate.
    pub fn load(&self) -> anyhow::Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let chain = certificates(&self.cert)?;
        let key = PrivateKeyDer::from_pem_slice(&self.key.read()?)
            .ok()
            .with_context(|| format!("{}: holds no PEM private key", self.key))?;
        CertifiedKey::from_der(chain.clone(), key.clone_key(), &provider())
            .with_context(|| format!("{}: is not the key of {}", self.key, self.cert))?;
        Ok((chain, key))
    }

    fn files(&self) -> [FlagFile; 2] {
        [self.cert.clone(), self.key.clone()]
    }
}

fn certificates(file: &FlagFile) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(&file.read()?)
        .collect::<Result<_, _>>()
        .ok()
        .with_context(|| format!("{file}: is not valid PEM"))?;
    ensure!(!found.is_empty(), "{file}: holds no PEM certificate");
    Ok(found)
}

/// Reads a PEM file of CA certificates. Fails if it holds none, or a bad one.
pub fn roots(ca: &FlagFile) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(ca)? {
        roots.add(certificate).with_context(|| format!("{ca}: holds a bad certificate"))?;
    }
    Ok(roots)
}

fn system_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}

/// Returns a client config that trusts `ca`, or the system's certificates if that is `None`. The
/// client shows `identity` to the server, and offers the protocol `alpn`, if they are given.
pub fn client(
    ca: Option<FlagFile>,
    identity: Option<Identity>,
    alpn: Option<&'static [u8]>,
) -> anyhow::Result<Rotating<Arc<ClientConfig>>> {
    let files = ca.iter().cloned().chain(identity.iter().flat_map(Identity::files)).collect();
    Rotating::load(files, move || {
        let roots = ca.as_ref().map_or_else(|| Ok(system_roots()), roots)?;
        let mut config = client_config(roots, identity.as_ref())?;
        config.alpn_protocols.extend(alpn.map(<[u8]>::to_vec));
        Ok(Arc::new(config))
    })
}

/// Returns a client config for actors, whose certificates seldom name their addresses. It checks only
/// that a certificate comes from `ca`, so the caller has to check any name with [`has_name`].
pub fn client_for_actors(
    ca: FlagFile,
    identity: Option<Identity>,
) -> anyhow::Result<Rotating<Arc<ClientConfig>>> {
    let files = [ca.clone()].into_iter().chain(identity.iter().flat_map(Identity::files)).collect();
    Rotating::load(files, move || {
        let mut config = client_config(roots(&ca)?, identity.as_ref())?;
        config.dangerous().set_certificate_verifier(Arc::new(AnyNameVerifier::new(roots(&ca)?)?));
        Ok(Arc::new(config))
    })
}

fn client_config(
    roots: RootCertStore,
    identity: Option<&Identity>,
) -> anyhow::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    Ok(match identity.map(Identity::load).transpose()? {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key)?,
        None => builder.with_no_client_auth(),
    })
}

/// Returns whether a certificate has exactly this name, as a URI or as a DNS name.
pub fn has_name(certificate: &CertificateDer, name: &str) -> bool {
    webpki::EndEntityCert::try_from(certificate).is_ok_and(|parsed| {
        parsed.valid_uri_names().chain(parsed.valid_dns_names()).any(|own| own == name)
    })
}

/// Returns a server config for HTTP/2. With a `client_ca`, every client must show a certificate
/// from that CA.
pub fn server(
    identity: Identity,
    client_ca: Option<FlagFile>,
) -> anyhow::Result<Rotating<Arc<ServerConfig>>> {
    let files = client_ca.iter().cloned().chain(identity.files()).collect();
    Rotating::load(files, move || {
        let verifier = match &client_ca {
            Some(ca) => {
                WebPkiClientVerifier::builder_with_provider(Arc::new(roots(ca)?), provider())
                    .build()?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let (chain, key) = identity.load()?;
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)?;
        config.alpn_protocols.push(b"h2".to_vec());
        Ok(Arc::new(config))
    })
}
