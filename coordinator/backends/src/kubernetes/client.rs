//! This module creates the client for the API server, which goes through a proxy when kubectl would.

use std::net::IpAddr;

use anyhow::Context;
use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use kube::{Client, Config};

/// Creates a client from `KUBECONFIG` or the pod's service account. It makes no call yet.
pub async fn connect() -> anyhow::Result<Client> {
    let unusable = "--backend kubernetes://: run Rouse in a pod that has a service account's token, or set KUBECONFIG";
    let mut config = Config::infer().await.context(unusable)?;
    // The client must not retry, because the core does that within its own limits.
    config.default_retry = false;
    // The crate `kube` reads HTTPS_PROXY only beside a kubeconfig, and then uses it for any server.
    // A kubeconfig's own `proxy-url` is left as it is.
    let proxy = variable("HTTPS_PROXY");
    if config.proxy_url.is_none() || config.proxy_url == proxy.parse().ok() {
        config.proxy_url = proxy_for(&config.cluster_url, &proxy, &variable("NO_PROXY"))?;
    }
    config.try_into().context(unusable)
}

/// Returns a variable's value, by its name in upper or else in lower case, or an empty text.
fn variable(name: &str) -> String {
    let values = [name, &name.to_lowercase()].map(|name| std::env::var(name).unwrap_or_default());
    values.into_iter().find(|value| !value.is_empty()).unwrap_or_default()
}

fn proxy_for(server: &Uri, proxy: &str, no_proxy: &str) -> anyhow::Result<Option<Uri>> {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let matcher = Matcher::builder().https("http://proxy").no(no_proxy).build();
    if proxy.is_empty() || is_local || no_proxy.trim() == "*" || matcher.intercept(server).is_none()
    {
        return Ok(None);
    }
    let url = if proxy.contains("://") { proxy.to_owned() } else { format!("http://{proxy}") };
    // The error leaves the value out, since that may hold a password.
    Ok(Some(url.parse().context("HTTPS_PROXY: write a URL, like http://proxy.example.com:3128")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proxy_is_used_when_kubectl_would_use_it() {
        for (server, no_proxy, is_used) in [
            ("https://10.96.0.1", "", true),
            ("https://10.96.0.1", "localhost,10.1.0.0/16", true),
            ("https://10.96.0.1", "localhost, 10.96.0.0/12,", false),
            ("https://10.96.0.1", "*", false),
            ("https://api.example.com:6443", ".example.com", false),
            ("https://127.0.0.1:6443", "", false),
            ("https://[::1]:6443", "", false),
            ("http://10.96.0.1", "", false),
        ] {
            let found = proxy_for(&server.parse().unwrap(), "proxy:3128", no_proxy).unwrap();
            assert_eq!(
                found,
                is_used.then(|| Uri::from_static("http://proxy:3128")),
                "{server} {no_proxy}"
            );
        }
    }
}
