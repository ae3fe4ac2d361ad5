//! This module asks an actor whether it has work in the background, by its `busy` command or over
//! HTTP, whichever backend runs it. The `Registry` asks just before a sleep.
//!
//! A check that gets no clear answer counts as busy, so that missing information causes no sleep.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use futures_util::{StreamExt, future::ready, stream};
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use rouse_catalog::{ActorSpec, BusyCheck, HttpBusyCheck, Words, values};
use rouse_core::{Backend, Route, Trace};
use rouse_proto::ActorId;
use rouse_system::{
    FlagFile, Rotating, Stream, send_once, send_once_in_http2,
    tls::{self, Identity},
};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, rustls::ClientConfig};
use tracing::warn;

use crate::{checks::check_invocation, invocation::exits_zero};

/// How long a check may take. The lookup before it may take as long again.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The most bytes of an answer that are searched for `busy_if`.
const LARGEST_ANSWER: usize = 1 << 20;
/// The most instances of one actor, such as pods, that are asked at once.
const ASKED_AT_ONCE: usize = 32;
const USER_AGENT: &str = "rouse-busy";

/// The flags that say how actors are asked whether they are busy.
#[derive(Clone, clap::Args)]
pub struct BusyConfig {
    /// Rouse asks an actor with no `busy` key at this path before a sleep; 409 or 423 means busy
    #[arg(long, env = "ROUSE_BUSY", value_name = "http:/PATH", value_parser = values::busy_path)]
    busy: Option<String>,
    /// A 2xx answer to --busy that holds this text means busy too
    #[arg(long, env = "ROUSE_BUSY_IF", value_name = "TEXT", value_parser = values::busy_text)]
    busy_if: Option<String>,
    /// Ask a backend's actors over TLS, and trust this CA, as the gateway's --upstream-ca does
    #[arg(long, env = "ROUSE_BUSY_CA", value_name = "FILE")]
    busy_ca: Option<PathBuf>,
    /// Client certificate chain to show those actors
    #[arg(long, env = "ROUSE_BUSY_CERT", value_name = "FILE")]
    busy_cert: Option<PathBuf>,
    /// Private key for --busy-cert [default: in the certificate's file]
    #[arg(long, env = "ROUSE_BUSY_KEY", value_name = "FILE")]
    busy_key: Option<PathBuf>,
}

impl BusyConfig {
    /// Returns whether actors that have no key of their own are asked.
    pub fn asks_every_actor(&self) -> bool {
        self.busy.is_some()
    }

    /// Refuses a flag that would do nothing without another. `needs_tls` says that the backend's
    /// actors speak only TLS.
    pub(crate) fn check(&self, needs_tls: bool) -> anyhow::Result<()> {
        let Self { busy, busy_if, busy_ca, busy_cert, busy_key } = self;
        ensure!(busy_if.is_none() || busy.is_some(), "--busy-if needs --busy");
        ensure!(busy_key.is_none() || busy_cert.is_some(), "--busy-key needs --busy-cert");
        ensure!(busy_cert.is_none() || busy_ca.is_some(), "--busy-cert needs --busy-ca");
        ensure!(
            !needs_tls || busy.is_none() || busy_cert.is_some(),
            "--busy: this backend's actors speak mTLS; give --busy-ca and --busy-cert"
        );
        Ok(())
    }
}

/// Asks actors whether they are busy.
pub struct BusyAsker {
    /// The check for actors that have no `busy` key.
    default: Option<HttpBusyCheck>,
    tls: Option<Rotating<Arc<ClientConfig>>>,
}

/// One GET of an HTTP check, apart from the address that it goes to.
struct Question<'a> {
    check: &'a HttpBusyCheck,
    /// The header by which the backend has requests name their actor, if it has one.
    naming: Option<(&'static str, String)>,
    /// The actor's own host, for a server that turns down one that it does not know.
    host: Option<String>,
    speaks_http2: bool,
    tls: Option<Arc<ClientConfig>>,
    /// A name that the server's certificate must have.
    identity: Option<Arc<str>>,
}

impl BusyAsker {
    /// Reads the certificates that the flags name.
    pub fn new(config: &BusyConfig) -> anyhow::Result<Self> {
        let identity = Identity::given(
            FlagFile::given("--busy-cert", config.busy_cert.as_ref()),
            FlagFile::given("--busy-key", config.busy_key.as_ref()),
        );
        let ca = FlagFile::given("--busy-ca", config.busy_ca.as_ref());
        let with_text = |path| HttpBusyCheck { path, busy_if: config.busy_if.clone() };
        Ok(Self {
            default: config.busy.clone().map(with_text),
            tls: ca.map(|ca| tls::client_for_actors(ca, identity)).transpose()?,
        })
    }

    /// Returns why the actor has to stay awake, if it does. `spec` is its settings, if it is listed.
    pub async fn ask(
        &self,
        backend: &dyn Backend,
        actor: &ActorId,
        spec: Option<&ActorSpec>,
    ) -> Option<String> {
        let check = spec.and_then(ActorSpec::busy).or(self.default.clone().map(BusyCheck::Http));
        let (kind, answer) = match (&check, spec) {
            (Some(BusyCheck::Command(command)), Some(spec)) => {
                ("command", run_command(backend, actor, spec, command).await)
            }
            // A job has exited, so nothing is left of it to ask.
            (Some(BusyCheck::Http(check)), _) if !spec.is_some_and(ActorSpec::is_job) => {
                ("check", self.ask_instances(backend, actor, spec, check).await)
            }
            _ => return backend.busy(actor).await,
        };
        match answer {
            Ok(is_busy) => is_busy.then(|| format!("its `busy` {kind} says so")),
            Err(error) => {
                let cause = format!("its `busy` {kind} failed, which counts as busy: {error:#}");
                warn!(%actor, cause, "cannot tell whether it is busy");
                Some(cause)
            }
        }
    }

    /// Asks the actor in every place where it runs, and returns whether it is busy in any.
    async fn ask_instances(
        &self,
        backend: &dyn Backend,
        actor: &ActorId,
        spec: Option<&ActorSpec>,
        check: &HttpBusyCheck,
    ) -> anyhow::Result<bool> {
        let route = look_up(backend, actor).await?;
        let own_pool = || Some((**route.as_ref()?.pools.get(&None)?).clone());
        let (addresses, speaks_http2) = match backend.all_instances(actor).or_else(own_pool) {
            Some(pool) => (pool.addresses, pool.speaks_http2),
            None => (route.iter().map(|route| route.address).collect(), false),
        };
        let is_local = spec.is_some_and(|spec| spec.platform.is_local());
        let question = &Question {
            check,
            naming: backend.naming_header(actor),
            host: spec.iter().flat_map(|spec| &spec.hosts).find_map(|claim| claim.host_of(actor)),
            speaks_http2,
            tls: self.tls.as_ref().filter(|_| !is_local).map(Rotating::get),
            identity: route.and_then(|route| route.identity),
        };
        let ask = async |address| {
            let answer = timeout(TIMEOUT, question.ask(address)).await;
            let answer = answer.unwrap_or_else(|_| Err(anyhow!("no answer within {TIMEOUT:?}")));
            answer.with_context(|| format!("GET {} at {address}", check.path))
        };
        let answers = stream::iter(addresses).map(ask).buffer_unordered(ASKED_AT_ONCE);
        let mut not_idle = answers.filter(|answer| ready(!matches!(answer, Ok(false))));
        not_idle.next().await.unwrap_or(Ok(false))
    }
}

async fn look_up(backend: &dyn Backend, actor: &ActorId) -> anyhow::Result<Option<Route>> {
    let found = timeout(TIMEOUT, backend.lookup(actor, &Trace::default())).await;
    Ok(found.map_err(|_| anyhow!("its lookup took over {TIMEOUT:?}"))??)
}

async fn run_command(
    backend: &dyn Backend,
    actor: &ActorId,
    spec: &ActorSpec,
    command: &Words,
) -> anyhow::Result<bool> {
    let Some(route) = look_up(backend, actor).await? else { return Ok(false) };
    let command = check_invocation(route.address, command, actor, spec);
    exits_zero(&command.map_err(anyhow::Error::msg)?, TIMEOUT).await
}

impl Question<'_> {
    /// Returns whether the instance at this address is busy. No redirect is followed, and no part of
    /// the answer goes into an error, since the actor may be a tenant's.
    async fn ask(&self, address: SocketAddr) -> anyhow::Result<bool> {
        let means_busy = |status| matches!(status, StatusCode::CONFLICT | StatusCode::LOCKED);
        let mut response = self.get(address, &address.to_string()).await?;
        if let Some(host) = &self.host
            && response.status().is_client_error()
            && !means_busy(response.status())
        {
            response = self.get(address, host).await?;
        }
        let text = match (response.status(), &self.check.busy_if) {
            (status, _) if means_busy(status) => return Ok(true),
            (status, _) if !status.is_success() => bail!("it answered {status}"),
            (_, None) => return Ok(false),
            (_, Some(text)) => text,
        };
        match Limited::new(response.into_body(), LARGEST_ANSWER).collect().await {
            Ok(body) => Ok(String::from_utf8_lossy(&body.to_bytes()).contains(text)),
            Err(error) if error.is::<LengthLimitError>() => bail!("its answer is over 1 MiB"),
            Err(error) => Err(anyhow!(error)),
        }
    }

    async fn get(&self, address: SocketAddr, host: &str) -> anyhow::Result<Response<Incoming>> {
        let (stream, path) = (self.connect(address).await?, &self.check.path);
        let request = Request::builder().header(header::USER_AGENT, USER_AGENT);
        let request =
            self.naming.iter().fold(request, |request, (name, value)| request.header(*name, value));
        if self.speaks_http2 {
            return send_once_in_http2(stream, request.uri(format!("http://{host}{path}"))).await;
        }
        let request = request.header(header::HOST, host).header(header::CONNECTION, "close");
        send_once(stream, request.uri(path)).await
    }

    async fn connect(&self, address: SocketAddr) -> anyhow::Result<Stream> {
        let tcp = TcpStream::connect(address).await?;
        let Some(config) = self.tls.clone() else { return Ok(Box::new(tcp)) };
        let stream = TlsConnector::from(config).connect(address.ip().into(), tcp).await?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        if let Some(name) = &self.identity {
            let is_named = certificate.is_some_and(|certificate| tls::has_name(certificate, name));
            ensure!(is_named, "its certificate is not for {name}");
        }
        Ok(Box::new(stream))
    }
}
