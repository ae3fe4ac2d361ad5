//! This module parses the `--valkey` URLs into addresses, a login and TLS settings, which
//! `connection` uses for every server. Errors never repeat a URL, since it may hold a password.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use percent_encoding::percent_decode_str;
use redis::{ProtocolVersion, RedisConnectionInfo};
use rouse_system::{
    Dialer, FlagFile, HostPort,
    tls::{self, Identity},
};
use url::Url;

const DEFAULT_PORT: u16 = 6379;
const FORM: &str = "--valkey: write valkey://[USER:PASSWORD@]HOST[:PORT][/DB], or valkeys:// for TLS, \
                    and percent-encode any of / ? # @ , % in the password";

/// The checked settings that say where Valkey is and how to log in. They are made by
/// [`Self::parse`], and then completed by [`Self::with_tls`].
pub struct ValkeySettings {
    /// The addresses to connect to first. There is exactly one unless `cluster` is set.
    pub(super) seeds: Vec<HostPort>,
    pub(super) cluster: bool,
    pub(super) login: RedisConnectionInfo,
    /// The login to try if the first is refused. It is set for `valkey://WORD@HOST`, which clients
    /// read in two ways: as a user with no password, and as a password alone.
    pub(super) other_login: Option<RedisConnectionInfo>,
    pub(super) dialer: Dialer,
    uses_tls: bool,
}

/// Everything that a Valkey URL says apart from its address.
#[derive(PartialEq)]
struct UrlOptions {
    uses_tls: bool,
    user: String,
    password: Option<String>,
    database: i64,
}

impl ValkeySettings {
    /// Parses the URL of a standalone server, or those of a cluster's seed nodes. The first URL's
    /// login serves for every node, so the others must repeat it or have none.
    pub fn parse(urls: &[String], cluster: bool) -> anyhow::Result<Self> {
        let has_query = |url: &String| Url::parse(url).is_ok_and(|url| url.query().is_some());
        ensure!(
            !urls.iter().any(has_query),
            "{FORM}. It takes no query, so remove the ? and what follows"
        );
        let parsed: Vec<_> =
            urls.iter().map(|url| parse_url(url).context(FORM)).collect::<Result<_, _>>()?;
        let Some(((_, options), others)) = parsed.split_first() else {
            bail!("--valkey-cluster: give at least one seed node with --valkey");
        };
        ensure!(
            cluster || others.is_empty(),
            "--valkey: give one URL, or add --valkey-cluster for seed nodes"
        );
        for (_, other) in others {
            let has_no_login = other.user.is_empty() && other.password.is_none();
            ensure!(
                other == options || (has_no_login && other.uses_tls == options.uses_tls),
                "--valkey: every seed node needs the same scheme, user and password"
            );
        }
        ensure!(
            !cluster || options.database == 0,
            "--valkey: remove the database number for a cluster"
        );

        let mut login = RedisConnectionInfo::default()
            .set_protocol(ProtocolVersion::RESP3)
            .set_db(options.database)
            .set_skip_set_lib_name();
        let is_lone_word = !options.user.is_empty() && options.password.is_none();
        let other_login = is_lone_word.then(|| login.clone().set_password(&options.user));
        if !options.user.is_empty() {
            login = login.set_username(&options.user).set_password("");
        }
        if let Some(password) = &options.password {
            login = login.set_password(password);
        }
        let uses_tls = options.uses_tls;
        let seeds = parsed.into_iter().map(|(peer, _)| peer).collect();
        Ok(Self { seeds, cluster, login, other_login, dialer: Dialer::default(), uses_tls })
    }

    /// Turns TLS on if the URLs ask for it, and loads its files. Without this call, even a
    /// `valkeys://` URL is dialled in plain text. Fails if TLS settings are given for a plain URL.
    pub fn with_tls(
        mut self,
        ca: Option<FlagFile>,
        identity: Option<Identity>,
        server_name: Option<String>,
    ) -> anyhow::Result<Self> {
        if self.uses_tls {
            self.dialer =
                Dialer { tls: Some(Arc::new(tls::client(ca, identity, None)?)), server_name };
        } else if ca.is_some() || identity.is_some() || server_name.is_some() {
            bail!("--valkey: the --valkey-ca, -cert and -server-name flags need a valkeys:// URL");
        }
        Ok(self)
    }
}

fn parse_url(text: &str) -> Option<(HostPort, UrlOptions)> {
    let url = Url::parse(text).ok().filter(|url| url.fragment().is_none())?;
    let decode = |part| Some(percent_decode_str(part).decode_utf8().ok()?.into_owned());
    let options = UrlOptions {
        uses_tls: match url.scheme() {
            "valkey" | "redis" => false,
            "valkeys" | "rediss" => true,
            _ => return None,
        },
        user: decode(url.username())?,
        password: url.password().map_or(Some(None), |password| decode(password).map(Some))?,
        database: match url.path().trim_start_matches('/') {
            "" => 0,
            number => number.parse::<u16>().ok()?.into(),
        },
    };
    Some((HostPort::of_url(&url, DEFAULT_PORT)?, options))
}
