//! Envoy reloads a certificate only if it learned of it through SDS, which a bootstrap cannot
//! hold. So each gets a small SDS file that names its paths, and holds no secret itself.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{PathBuf, absolute},
};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::net::{
    FlagFile,
    tls::{self, Identity},
};

pub struct SecretFiles {
    pub folder: PathBuf,
    /// Off when the certificates exist only where Envoy will run.
    pub check: bool,
}

impl SecretFiles {
    pub fn identity(&self, identity: &Identity) -> anyhow::Result<PathBuf> {
        if self.check {
            identity.load()?;
            [&identity.cert, &identity.key].into_iter().try_for_each(check_encoding)?;
        }
        let files = json!({"certificate_chain": source(&identity.cert)?, "private_key": source(&identity.key)?});
        self.write("tls_certificate", files)
    }

    pub fn ca(&self, ca: &FlagFile) -> anyhow::Result<PathBuf> {
        if self.check {
            tls::roots(ca)?;
            check_encoding(ca)?;
        }
        self.write("validation_context", json!({"trusted_ca": source(ca)?}))
    }

    /// Named after its content, so that several configs can share the folder.
    fn write(&self, kind: &str, files: Value) -> anyhow::Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        files.to_string().hash(&mut hasher);
        let name = format!("{kind}_{:016x}", hasher.finish());
        let secret = json!({"resources": [{
            "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret",
            "name": "secret",
            kind: files,
        }]});
        let path = absolute(self.folder.join(name).with_extension("json"))?;
        fs::create_dir_all(&self.folder)
            .and_then(|()| fs::write(&path, format!("{secret:#}\n")))
            .with_context(|| format!("--sds-dir {}: cannot write there", self.folder.display()))?;
        Ok(path)
    }
}

/// Envoy reads the file itself.
fn check_encoding(file: &FlagFile) -> anyhow::Result<()> {
    ensure!(
        encoding_rs::Encoding::for_bom(&file.read_raw()?).is_none(),
        "{file}: starts with a byte order mark; save it as plain UTF-8 for Envoy"
    );
    Ok(())
}

/// Not canonical: Kubernetes rotates a file by moving a link on the way to it.
fn source(file: &FlagFile) -> anyhow::Result<Value> {
    Ok(json!({"filename": absolute(&file.path).with_context(|| format!("{file}: is not a path"))?}))
}
