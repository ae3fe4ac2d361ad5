//! This module makes Envoy follow certificates that are replaced while it runs. `tls` writes the
//! files through [`SecretFiles`], and `rouse run` spawns [`announce_changes`].
//!
//! Envoy reloads a certificate only if it learned of it through its secret discovery service (SDS),
//! whose resources a bootstrap cannot hold. So each certificate gets a small SDS file that names
//! its paths, and holds no secret itself.
//!
//! By itself Envoy notices only a rename, and certbot, for one, removes a link and makes it again.
//! Envoy 1.40 can poll the files instead. Under `rouse run`, any Envoy watches the SDS folder, and
//! `announce_changes` does the polling.

use std::{
    fs,
    path::{PathBuf, absolute},
};

use anyhow::{Context, ensure};
use rouse_system::{
    Digest, FlagFile, Watcher, state,
    tls::{self, Identity},
};
use serde_json::{Value, json};

/// The writer of the SDS files that tell Envoy where its certificates are.
pub struct SecretFiles {
    /// The folder for the SDS files, from `--sds-dir`. It is created when the first is written.
    pub folder: PathBuf,
    /// Whether to open and check each certificate. It is off when the certificates exist only where
    /// Envoy will run.
    pub check: bool,
    /// Whether `announce_changes` runs for these files.
    pub is_announced: bool,
}

impl SecretFiles {
    /// Writes the SDS file for a certificate chain and its key, and returns its absolute path.
    pub fn identity(&self, identity: &Identity) -> anyhow::Result<PathBuf> {
        if self.check {
            identity.load()?;
            [&identity.cert, &identity.key].into_iter().try_for_each(check_encoding)?;
        }
        let files = json!({"certificate_chain": source(&identity.cert)?, "private_key": source(&identity.key)?});
        self.write("tls_certificate", files)
    }

    /// Writes the SDS file for trusted CA certificates, and returns its absolute path.
    pub fn ca(&self, ca: &FlagFile) -> anyhow::Result<PathBuf> {
        if self.check {
            tls::roots(ca)?;
            check_encoding(ca)?;
        }
        self.write("validation_context", json!({"trusted_ca": source(ca)?}))
    }

    /// Writes one SDS file. It is named after its content, so that several configs can share the
    /// folder.
    fn write(&self, kind: &str, mut files: Value) -> anyhow::Result<PathBuf> {
        if self.is_announced {
            files["watched_directory"] = json!({"path": absolute(&self.folder)?});
        }
        let name = format!("{kind}_{}", Digest::default().text(&files.to_string()).name());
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

/// Makes Envoy read its certificates again whenever one of `files` has changed, by a rename in the
/// SDS folder. Envoy keeps its old certificate for as long as the new one and its key do not match.
/// This function returns only if `files` is empty.
pub async fn announce_changes(files: Vec<PathBuf>, sds_folder: PathBuf) {
    let Some((first, others)) = files.split_first() else { return };
    let mut watcher = Watcher::new(first);
    watcher.watch_too(others);
    loop {
        watcher.until_changed().await;
        watcher.until_settled().await;
        if let Err(error) = state::replace(&sds_folder.join("changed"), "") {
            eprintln!("rouse: cannot tell Envoy of a new certificate: {error:#}");
        }
    }
}

/// Refuses a file that starts with a byte order mark. Rouse could decode such a file, but Envoy
/// reads this one itself.
fn check_encoding(file: &FlagFile) -> anyhow::Result<()> {
    ensure!(
        encoding_rs::Encoding::for_bom(&file.read_raw()?).is_none(),
        "{file}: starts with a byte order mark; save it as plain UTF-8 for Envoy"
    );
    Ok(())
}

/// Returns a file as a `DataSource` in Envoy's config. The path is absolute but not canonical,
/// because Kubernetes rotates a file by moving a symbolic link on the way to it.
fn source(file: &FlagFile) -> anyhow::Result<Value> {
    Ok(json!({"filename": absolute(&file.path).with_context(|| format!("{file}: is not a path"))?}))
}
