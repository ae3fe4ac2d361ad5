//! rustls configurations from PEM files that may rotate.

use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
    sign::CertifiedKey,
};

use super::{FlagFile, Rotating};

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

/// A certificate chain and its key, which may share one file.
#[derive(Clone, Debug)]
pub struct Identity {
    pub cert: FlagFile,
    pub key: FlagFile,
}

impl Identity {
    pub fn given(cert: Option<FlagFile>, key: Option<FlagFile>) -> Option<Self> {
        cert.map(|cert| Self { key: key.unwrap_or_else(|| cert.clone()), cert })
    }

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

/// With no `ca`, the system's certificates are trusted.
pub fn client(
    ca: Option<FlagFile>,
    identity: Option<Identity>,
    alpn: Option<&'static [u8]>,
) -> anyhow::Result<Rotating<Arc<ClientConfig>>> {
    let files = ca.iter().cloned().chain(identity.iter().flat_map(Identity::files)).collect();
    Rotating::load(files, move || {
        let roots = ca.as_ref().map_or_else(|| Ok(system_roots()), roots)?;
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let mut config = match identity.as_ref().map(Identity::load).transpose()? {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key)?,
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols.extend(alpn.map(<[u8]>::to_vec));
        Ok(Arc::new(config))
    })
}

/// With a `client_ca`, every client needs a certificate from it.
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
