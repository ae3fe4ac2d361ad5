//! A renewed certificate is served, however its files are replaced.

use std::{fs, os::unix::fs::symlink};

use rouse_tests::{
    certs::Authority,
    client::Call,
    envoy::Bootstrap,
    process::{filter_module, rouse, tool},
    run::Folder,
    wait::{ms, until},
};

/// Does to one file what certbot does: writes a new one, removes the link, and makes it again.
fn relink(folder: &Folder, name: &str, pem: &str) {
    let (target, link) = (format!("archive/{name}{}", fastrand::u64(..)), folder.path(name));
    folder.write(&target, pem);
    let _ = fs::remove_file(&link);
    symlink(target, link).unwrap();
}

fn rewrite(folder: &Folder, name: &str, pem: &str) {
    folder.write(name, pem);
}

/// Returns a new authority, with a certificate from it and that certificate's key.
fn issue() -> (Authority, String, String) {
    let authority = Authority::default();
    let mut key = authority.issue().bundle();
    let certificate = key.split_off(key.find("-----BEGIN CERTIFICATE").unwrap());
    (authority, certificate, key)
}

fn install_first(folder: &Folder) -> Authority {
    let (authority, certificate, key) = issue();
    relink(folder, "cert", &certificate);
    relink(folder, "key", &key);
    authority
}

async fn assert_follows(folder: &Folder, mut authority: Authority, call: impl Fn() -> Call) {
    let is_from = async |authority: &Authority| {
        call().tls(&Authority::client_config(&[authority])).try_send().await.is_ok()
    };
    for replace in [relink, rewrite] {
        let (next, certificate, key) = issue();
        replace(folder, "cert", &certificate);
        // Nothing shows that the mismatch has been seen, so this outlasts the time to see it.
        for _ in 0..15 {
            assert!(is_from(&authority).await, "the old certificate stays until the key matches");
            tokio::time::sleep(ms(100)).await;
        }
        replace(folder, "key", &key);
        until("the new certificate is served", async || is_from(&next).await).await;
        authority = next;
    }
}

#[tokio::test]
async fn under_rouse_run() {
    let folder = Folder::with("gateway: { tls_cert: cert, tls_key: key }\nactors: {}");
    let authority = install_first(&folder);
    let run = folder.run(&[]).await;
    assert_follows(&run.folder, authority, || run.get("nobody")).await;
}

#[tokio::test]
async fn in_a_printed_config() {
    let (folder, mut command) = (Folder::default(), rouse("envoy-config"));
    let authority = install_first(&folder);
    command.env("ENVOY_BIN", tool("envoy").get_program());
    let flags = ["cert", "key"].map(|name| format!("--tls-{name}={}", folder.path(name).display()));
    let envoy =
        Bootstrap::generate_with(command, &filter_module(), &[], &flags).await.start().await;
    assert_follows(&folder, authority, || envoy.get_host("no.such.test")).await;
}
