//! The links from the status page to actors. A coordinator never sees the gateway's scheme or port,
//! so `--actor-url` gives those, together with the gateway's host pattern.

use std::str::FromStr;

use rouse_catalog::Directory;
use rouse_proto::{ActorId, HostPattern};

/// The form of the URL at which a browser reaches an actor, like `https://{name}.example.com`.
#[derive(Clone)]
pub struct ActorUrl {
    scheme: String,
    pattern: HostPattern,
    port: Option<u16>,
}

impl FromStr for ActorUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let fix = "write a URL with {name} in its host and no path, like https://{name}.{space}.example.com";
        let parts = text.trim_end_matches('/').split_once("://");
        let (scheme, rest) =
            parts.filter(|(scheme, _)| ["http", "https"].contains(scheme)).ok_or(fix)?;
        let (host, port) = match rest.split_once(':') {
            Some((host, port)) => (host, Some(port.parse().map_err(|_| fix)?)),
            None => (rest, None),
        };
        Ok(Self { scheme: scheme.into(), pattern: host.parse().map_err(|_| fix)?, port })
    }
}

impl ActorUrl {
    /// Returns a URL that leads to the actor, or `None` if no host is known to do so. The directory
    /// is asked about each likely host, so that a link never leads to another actor.
    pub fn link(&self, directory: &Directory, actor: &ActorId) -> Option<String> {
        let by_pattern = self.pattern.host(actor).map(|host| (host, Some(actor.clone())));
        let claims = directory.spec(actor).into_iter().flat_map(|spec| &spec.hosts);
        // An actor that has claimed every host has none of its own, and is reached at `localhost`.
        let own = claims.filter_map(|claim| claim.host_of(actor)).chain(["localhost".into()]);
        let mut hosts = by_pattern.into_iter().chain(own.map(|host| (host, None)));
        let (host, _) = hosts.find(|(host, guess)| {
            directory.resolve(Some(host), guess.clone()).actor == actor.as_str()
        })?;
        let port = self.port.map(|port| format!(":{port}")).unwrap_or_default();
        Some(format!("{}://{host}{port}/", self.scheme))
    }
}

#[cfg(test)]
mod tests {
    use rouse_catalog::{Settings, Source};

    use super::*;

    #[test]
    fn a_link_leads_to_its_actor_or_is_left_out() {
        let link = |file: &str, actor: &str| {
            let source = Source::new("rouse.yaml".as_ref(), file.to_owned()).unwrap();
            let url: ActorUrl = "https://{name}.{space}.example.com:8443/".parse().unwrap();
            url.link(&Settings::parse(source).unwrap().directory, &actor.parse().unwrap())
        };
        for (file, actor, host) in [
            ("actors: {}", "shop/web", Some("web.shop.example.com")),
            ("actors: { shop/web: {} }", "shop/web", Some("web.shop.example.com")),
            ("actors: { notes: {} }", "notes", Some("notes.localhost")),
            ("actors: { shop/web: { hosts: ['*.a.test', b.test] } }", "shop/web", Some("b.test")),
            ("actors: { 'lab/{name}': { hosts: ['{name}.test'] } }", "lab/ann", Some("ann.test")),
            ("actors: { app: { hosts: '*' } }", "app", Some("localhost")),
            ("actors: { app: { hosts: '*' } }", "shop/web", None),
            ("actors: { shop/db: { hosts: [] } }", "shop/db", None),
        ] {
            assert_eq!(
                link(file, actor),
                host.map(|host| format!("https://{host}:8443/")),
                "{file}"
            );
        }
    }

    #[test]
    fn only_a_web_address_with_a_pattern_is_taken() {
        for text in [
            "javascript://{name}.a",
            "{name}.a",
            "http://a.test",
            "http://{name}.a/b",
            "http://{name}.a:x",
        ] {
            assert!(text.parse::<ActorUrl>().is_err(), "{text}");
        }
    }
}
