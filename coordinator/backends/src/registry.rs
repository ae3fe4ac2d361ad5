//! This module passes each of the core's calls to the backend that runs the actor, going by the
//! actor's settings in the catalog. The core sees the registry as its one `Backend`, and as the
//! source of each listed actor's policy, needs and group. With neither a file nor a discovery, the
//! core is given [`Registry::default_backend`] itself.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{
    future::join_all,
    stream::{self, BoxStream},
};
use jiff::Timestamp;
use parking_lot::Mutex;
use rouse_catalog::{ActorSpec, Catalog, Discovery, Platform, local_policy};
use rouse_core::{
    Backend, BackendEvent, Failure, Fault, Group, ListedActors, LogPart, Page, Policy, Route,
    StartProgress, SuspendError, Trace,
};
use rouse_proto::{ActorId, Endpoint, timing::Millis};
use tokio::{sync::mpsc, time::timeout};
use tracing::warn;
use url::Url;

use crate::{
    ActorProber, BackendConfig, BackendContext, OpenedBackend, Programs, busy::BusyAsker,
    command::CommandBackend, docker::DockerBackend, http::HttpBackend,
};

/// How long one backend may take over a page of `list`. The time is below the core's own limit, so
/// that one backend that hangs hides no other's actors.
const PAGE_TIMEOUT: Duration = Duration::from_secs(20);
/// A group keeps this many paused programs by default, or `max_awake` if that is more.
const DEFAULT_MAX_PAUSED: usize = 100;

/// All the backends of one coordinator, behind a single `Backend`.
pub struct Registry {
    context: BackendContext,
    /// The policy that the coordinator's flags give.
    base: Policy,
    commands: Arc<CommandBackend>,
    busy: BusyAsker,
    /// The backends for the keys `command` and `container`, in that order.
    local: [Arc<dyn Backend>; 2],
    /// The backend that `--backend` names.
    default: Option<Arc<dyn Backend>>,
    /// The backends that actors name with their own `backend` key. Each is opened by its first
    /// call.
    by_url: Mutex<HashMap<Url, Arc<dyn Backend>>>,
    /// The actors that `rouse restart` is putting to sleep, each with the channel on which its
    /// caller hears why it could not be stopped.
    restarting: Mutex<Vec<(ActorId, mpsc::UnboundedSender<String>)>>,
}

impl Registry {
    /// Opens the backends, and adopts the programs that an earlier coordinator left running. The
    /// second result is the discovery of `--backend`, if it has one, for the catalog to follow.
    /// `programs` is `None` where commands cannot run. With `is_restart`, a Docker that does not
    /// answer is waited for in the background, so that only its own actors are affected.
    pub async fn open(
        config: BackendConfig,
        base: Policy,
        catalog: Arc<Catalog>,
        programs: Option<Arc<Programs>>,
        is_restart: bool,
    ) -> anyhow::Result<(Arc<Self>, Option<Box<dyn Discovery>>)> {
        let (prober, busy) =
            (ActorProber::new(&config, catalog.clone()), BusyAsker::new(&config.busy)?);
        let containers = DockerBackend::start(catalog.clone(), prober.clone(), is_restart).await?;
        let context =
            BackendContext { config, catalog: catalog.clone(), containers: containers.clone() };
        let (mut default, mut discovery) = (None, None);
        if let Some((kind, url)) = context.config.chosen()? {
            let opened: OpenedBackend = kind.open(&url, &context).await?;
            (default, discovery) = (Some(opened.backend), opened.discovery);
        }
        let commands = Arc::new(CommandBackend::start(programs, catalog, prober));
        let local = [commands.clone() as _, Arc::new(containers) as _];
        let (by_url, restarting) = Default::default();
        let this = Self { context, base, commands, busy, local, default, by_url, restarting };
        Ok((Arc::new(this), discovery))
    }

    /// Returns the backend that `--backend` names. It can stand in for the registry where no actor
    /// has settings of its own. The result is `None` with `--busy`, which only the registry acts on.
    pub fn default_backend(&self) -> Option<Arc<dyn Backend>> {
        self.default.clone().filter(|_| !self.context.config.busy.asks_every_actor())
    }

    /// Runs `sleep`, which puts the actor to sleep, so that the actor ends up stopped even if it
    /// sleeps by pausing. The second result says why it has been left paused, if it has.
    pub async fn stopping_fully<T>(
        &self,
        actor: &ActorId,
        sleep: impl Future<Output = T>,
    ) -> (T, Result<(), String>) {
        let backend = self.current(actor).ok();
        let stop = async || match &backend {
            Some(backend) => backend.stop_paused(actor).await,
            None => Ok(()),
        };
        // An actor that is paused already gets no suspend call, and so is stopped here.
        let early = stop().await;
        let (sender, mut refusal) = mpsc::unbounded_channel();
        self.restarting.lock().push((actor.clone(), sender));
        let slept = sleep.await;
        let stopped = early.and(refusal.try_recv().map_or(Ok(()), Err));
        drop(refusal);
        self.restarting.lock().retain(|(_, caller)| !caller.is_closed());
        (slept, stopped)
    }

    fn spec(&self, actor: &ActorId) -> Option<Arc<ActorSpec>> {
        self.context.catalog.spec(actor)
    }

    fn of_platform(&self, platform: &Platform) -> Result<Arc<dyn Backend>, Failure> {
        let url = match platform {
            Platform::Command(_) => return Ok(self.local[0].clone()),
            Platform::Container(_) => return Ok(self.local[1].clone()),
            Platform::Default => {
                let missing = || Failure::new(Fault::NotFound, "there is no such actor");
                return self.default.clone().ok_or_else(missing);
            }
            Platform::Http(url) => url,
        };
        let mut by_url = self.by_url.lock();
        if let Some(backend) = by_url.get(url) {
            return Ok(backend.clone());
        }
        let backend = HttpBackend::new(url, &self.context.config.for_server(url));
        let backend = backend.map_err(|error| Failure::unavailable(format!("{error:#}")))?;
        Ok(by_url.entry(url.clone()).or_insert(Arc::new(backend)).clone())
    }

    /// Returns the backend that currently has the actor. A program that still runs stays with the
    /// backend for commands, even if the file has dropped it or given it to another backend.
    fn current(&self, actor: &ActorId) -> Result<Arc<dyn Backend>, Failure> {
        match self.commands.has_program(actor) {
            true => Ok(self.local[0].clone()),
            false => self.of_platform(platform_of(&self.spec(actor))),
        }
    }

    /// Returns the actor's settings, or why it may not be served at all.
    fn admit(&self, actor: &ActorId) -> Result<Option<Arc<ActorSpec>>, Failure> {
        let Some(spec) = self.spec(actor) else { return Ok(None) };
        if !spec.includes(actor) {
            return Err(Failure::new(Fault::NotFound, "it is not among its family's `names`"));
        }
        match spec.problem.as_ref().filter(|_| !self.is_up(actor)) {
            Some(problem) => Err(Failure::new(Fault::Broken, problem)),
            None => Ok(Some(spec)),
        }
    }

    /// Returns the mistake in a discovered actor's labels, if it has one.
    fn mistake(&self, actor: &ActorId) -> Option<String> {
        self.spec(actor)?.problem.clone()
    }

    /// Stops the members of a group that have been paused the longest, until it is within its
    /// limit.
    async fn enforce_max_paused(&self, group: &Group, max_paused: Option<usize>) {
        let mut paused: Vec<_> =
            self.local.iter().flat_map(|backend| backend.actors_paused()).collect();
        paused.retain(|(actor, _)| self.group(actor).is_some_and(|own| own.name == group.name));
        paused.sort_by_key(|(_, since)| Reverse(*since));
        let limit = max_paused.unwrap_or(DEFAULT_MAX_PAUSED.max(group.max_awake));
        let stop = |actor| self.local.iter().map(move |backend| backend.stop_paused(actor));
        join_all(paused.iter().skip(limit).flat_map(|(actor, _)| stop(actor))).await;
    }

    /// Returns the platforms that are reached over the network, and forgets those that are not in
    /// use.
    fn remote_platforms(&self) -> Vec<Platform> {
        let directory = self.context.catalog.directory();
        let urls = directory.listings().filter_map(|one| match &one.spec.platform {
            Platform::Http(url) => Some(url),
            _ => None,
        });
        let urls: BTreeSet<_> = urls.collect();
        self.by_url.lock().retain(|url, _| urls.contains(url));
        urls.into_iter().cloned().map(Platform::Http).chain([Platform::Default]).collect()
    }

    /// Returns one page of the running actors that belong to a remote platform. A failure is
    /// logged, and gives an empty page.
    async fn list_remote(&self, platform: &Platform, cursor: Option<&str>) -> Page {
        let Ok(backend) = self.of_platform(platform) else { return Page::default() };
        let page = timeout(PAGE_TIMEOUT, backend.list(cursor)).await;
        let page = page.unwrap_or_else(|_| Err(Failure::unavailable("no answer")));
        let page = page.inspect_err(|Failure { cause, .. }| {
            warn!(cause, "cannot list the running actors, so some may not be adopted")
        });
        let mut page = page.unwrap_or_default().unwrap_or_default();
        page.actors.retain(|actor| platform_of(&self.spec(actor)) == platform);
        page
    }
}

fn platform_of(spec: &Option<Arc<ActorSpec>>) -> &Platform {
    spec.as_ref().map_or(&Platform::Default, |spec| &spec.platform)
}

/// Lets the keys of a remote actor win over what its backend has said in the route.
fn under_own_keys(route: Route, spec: &Option<Arc<ActorSpec>>) -> Route {
    let Some(spec) = spec.as_ref().filter(|spec| !spec.platform.is_local()) else { return route };
    let ready_check = route.ready_check.filter(|_| spec.ready().is_none());
    Route { idle: spec.own_idle().or(route.idle), ready_check, ..route }
}

impl ListedActors for Registry {
    fn policy(&self, actor: &ActorId) -> Option<Arc<Policy>> {
        let removed = || self.commands.has_program(actor).then(|| local_policy(&self.base));
        self.spec(actor).map(|spec| spec.policy(&self.base)).or_else(removed).map(Arc::new)
    }

    fn needs(&self, actor: &ActorId) -> Vec<ActorId> {
        let is_listed = |need: &ActorId| self.spec(need).is_some();
        let Some(spec) = self.spec(actor) else { return Vec::new() };
        spec.needs_of(actor).filter(is_listed).collect()
    }

    fn shared_dependents(&self, need: &ActorId) -> Vec<ActorId> {
        self.context.catalog.directory().remote_dependents(need)
    }

    fn group(&self, actor: &ActorId) -> Option<Group> {
        self.spec(actor)?.group.clone()
    }

    fn scheduled(&self) -> Vec<ActorId> {
        self.context.catalog.directory().scheduled().to_vec()
    }

    fn open_window(&self, actor: &ActorId) -> Option<Millis> {
        let spec = self.spec(actor).filter(|spec| spec.includes(actor))?;
        spec.awake()?.opened(Timestamp::now())?.as_millisecond().try_into().ok()
    }
}

#[async_trait]
impl Backend for Registry {
    async fn lookup(&self, actor: &ActorId, trace: &Trace) -> Result<Option<Route>, Failure> {
        if self.commands.has_program(actor) {
            return self.commands.lookup(actor, trace).await;
        }
        let spec = self.admit(actor)?;
        let found = self.of_platform(platform_of(&spec))?.lookup(actor, trace).await?;
        Ok(found.map(|route| under_own_keys(route, &spec)))
    }

    async fn resume(&self, actor: &ActorId, token: u64, trace: &Trace) -> Result<Route, Failure> {
        let spec = self.admit(actor)?;
        let route = self.of_platform(platform_of(&spec))?.resume(actor, token, trace).await?;
        Ok(under_own_keys(route, &spec))
    }

    async fn suspend(&self, actor: &ActorId, token: u64) -> Result<(), SuspendError> {
        self.stop_hazard(actor).map_or(Ok(()), |hazard| Err(SuspendError::Refused(hazard)))?;
        // An actor that no backend runs is asleep already.
        let Ok(backend) = self.current(actor) else { return Ok(()) };
        backend.suspend(actor, token).await?;
        let mut restarts = self.restarting.lock().clone();
        restarts.retain(|(own, caller)| own == actor && !caller.is_closed());
        if !restarts.is_empty()
            && let Err(hazard) = backend.stop_paused(actor).await
        {
            restarts.iter().for_each(|(_, caller)| _ = caller.send(hazard.clone()));
        }
        if let Some(ActorSpec { group: Some(group), max_paused, .. }) = self.spec(actor).as_deref()
        {
            self.enforce_max_paused(group, *max_paused).await;
        }
        Ok(())
    }

    /// Lists the remote backends one after another, and adds the local actors to the first page. A
    /// cursor is the backend's number, followed by a colon and the backend's own cursor if it has
    /// one.
    async fn list(&self, cursor: Option<&str>) -> Result<Option<Page>, Failure> {
        let mut parts = cursor.unwrap_or("0").splitn(2, ':');
        let number = parts.next().and_then(|text| text.parse().ok()).unwrap_or(0);
        let platforms = self.remote_platforms();
        let platform = platforms.get(number).unwrap_or(&Platform::Default);
        let mut page = self.list_remote(platform, parts.next()).await;
        for backend in self.local.iter().filter(|_| cursor.is_none()) {
            page.actors.extend(backend.list(None).await?.unwrap_or_default().actors);
        }
        let next = (number + 1 < platforms.len()).then(|| (number + 1).to_string());
        Ok(Some(Page { cursor: page.cursor.map(|own| format!("{number}:{own}")).or(next), ..page }))
    }

    async fn busy(&self, actor: &ActorId) -> Option<String> {
        let backend = self.current(actor).ok().filter(|_| !self.commands.is_retiring(actor))?;
        self.busy.ask(&*backend, actor, self.spec(actor).as_deref()).await
    }

    fn stop_hazard(&self, actor: &ActorId) -> Option<String> {
        match self.mistake(actor).filter(|_| self.is_up(actor)) {
            Some(mistake) => Some(format!("{mistake} (it is kept awake until that is mended)")),
            None => self.current(actor).ok()?.stop_hazard(actor),
        }
    }

    fn report_hazard(&self, actor: &ActorId, hazard: &str) {
        // A mistake in the labels is not reported here, since discovery has reported it already.
        if self.mistake(actor).is_none()
            && let Ok(backend) = self.current(actor)
        {
            backend.report_hazard(actor, hazard);
        }
    }

    fn is_up(&self, actor: &ActorId) -> bool {
        self.current(actor).is_ok_and(|backend| backend.is_up(actor))
    }

    fn is_ending(&self, actor: &ActorId) -> bool {
        self.current(actor).is_ok_and(|backend| backend.is_ending(actor))
    }

    async fn unreachable_as_need(&self, actor: &ActorId) -> Option<String> {
        self.current(actor).ok()?.unreachable_as_need(actor).await
    }

    async fn intercepted(&self, port: u16, caller: IpAddr) -> Result<Endpoint, Failure> {
        self.of_platform(&Platform::Default)?.intercepted(port, caller).await
    }

    fn actors_up(&self) -> Vec<ActorId> {
        self.local.iter().flat_map(|backend| backend.actors_up()).collect()
    }

    fn events(&self) -> BoxStream<'static, BackendEvent> {
        let streams = self.local.iter().chain(&self.default).map(|backend| backend.events());
        Box::pin(stream::select_all(streams))
    }

    fn problem(&self, actor: &ActorId) -> Option<String> {
        let mistake = self.mistake(actor).filter(|_| !self.is_up(actor));
        mistake.or_else(|| self.current(actor).ok()?.problem(actor))
    }

    async fn output(&self, actor: &ActorId) -> Option<Vec<String>> {
        self.current(actor).ok()?.output(actor).await
    }

    async fn logs(
        &self,
        actor: &ActorId,
        lines: usize,
        cursor: Option<&str>,
    ) -> Result<LogPart, Failure> {
        self.current(actor)?.logs(actor, lines, cursor).await
    }

    async fn start_progress(&self, actor: &ActorId) -> Option<StartProgress> {
        self.current(actor).ok()?.start_progress(actor).await
    }

    async fn wind_down(&self) {
        self.commands.wind_down().await;
    }

    async fn shut_down(&self) {
        join_all(self.local.iter().chain(&self.default).map(|backend| backend.shut_down())).await;
    }
}
