//! `rouse run`: works out what to start.

use std::{
    env,
    ffi::OsString,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf, absolute},
};

use anyhow::{Context, bail};
use serde_json::json;

use super::{
    check::warnings,
    envoy_config,
    sections::{Part, flag_with},
    serve, values,
};
use crate::{
    backend::command::missing_program,
    envoy::{
        module::{EMBEDDED, FilterHost, Module},
        version::EnvoyVersion,
    },
    process::Port,
    run::{Plan, Record, supervise},
    settings::{Listing, Name, Platform, Settings, Source},
    state,
};

const USUAL_FILE: &str = "rouse.yaml";
const GENERATED_FILE: &str = "from-the-command-line.yaml";
const MOST_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Flags {
    /// [default: ./rouse.yaml]
    #[arg(long, env = "ROUSE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where clients connect [default: 127.0.0.1:8080]
    #[arg(long, value_name = "IP:PORT", value_parser = values::listen_address)]
    listen: Option<SocketAddr>,
    /// Put an actor to sleep after this long unused, unless it has its own `idle` [default: 15m]
    #[arg(long, value_name = "TIME", value_parser = |text: &str| values::idle(text).map(|_| text.to_owned()))]
    idle: Option<String>,
    /// When the program is ready: tcp, http, http:/PATH, none or exec:COMMAND [default: tcp]
    #[arg(long, value_name = "CHECK", requires = "program", value_parser = |text: &str| values::actor_ready_check(text).map(|_| text.to_owned()))]
    ready: Option<String>,
    /// What runs the actors that no file lists
    #[arg(long, value_name = "URL", conflicts_with = "program")]
    backend: Option<String>,
    /// Envoy 1.37.6, 1.38.4, 1.39.1 or later [default: envoy, from PATH]
    #[arg(long, env = "ENVOY_BIN", value_name = "PATH")]
    envoy: Option<PathBuf>,
    /// Which build of the filter Envoy runs [default: wasm]
    #[arg(long, value_name = "BUILD")]
    filter: Option<FilterHost>,
    /// The module for --filter native [default: as for envoy-config]
    #[arg(long, value_name = "PATH")]
    module: Option<PathBuf>,
    /// The Wasm module [default: as for envoy-config]
    #[arg(long, value_name = "PATH")]
    wasm: Option<PathBuf>,
    /// Where to keep its files [default: one for each config, in the user's state folder]
    #[arg(long, env = "ROUSE_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// One actor, `app`, for every host. {port} is filled in, and PORT is set
    #[arg(last = true, conflicts_with = "config")]
    program: Vec<String>,
}

impl Flags {
    pub async fn run(self) -> anyhow::Result<()> {
        let (settings, is_generated) = self.settings()?;
        let mut serve_flags = vec![flag_with("--config", &settings.source.path)];
        serve_flags.extend(self.idle.iter().map(|idle| flag_with("--idle", idle)));
        serve_flags.extend(self.backend.iter().map(|url| flag_with("--backend", url)));
        let serve: serve::Flags = Part::Coordinator.parse(&settings, &serve_flags)?;
        serve.check(&settings)?;
        let envoy = self.envoy()?;

        let folder = absolute(match self.state_dir.as_ref().or(serve.state_dir.as_ref()) {
            Some(folder) => folder.clone(),
            None if is_generated => state::home()?.join(state::digest((
                env::current_dir()?,
                &self.program,
                &self.backend,
            ))),
            None => state::folder_for(&settings.source.path)?,
        })?;
        let _lock = state::occupy(&folder)?;
        let last_good = folder.join("last-good.yaml");
        state::replace(&last_good, &settings.source.text)?;
        if is_generated {
            state::replace(&folder.join(GENERATED_FILE), &settings.source.text)?;
            serve_flags[0] = flag_with("--config", folder.join(GENERATED_FILE));
        }

        // An Envoy that has outlived the last run can be kept only if nothing changes for it.
        let last = Record::left_in(&folder);
        let is_set = |key: &str| {
            settings.coordinator.contains_key(key)
                || env::var_os(format!("ROUSE_{}", key.to_uppercase())).is_some()
        };
        let grpc = inner_port(
            is_set("listen").then_some(serve.listen),
            last.as_ref().map(|last| last.grpc),
        )?;
        let admin = inner_port(
            is_set("admin_listen").then_some(serve.admin_listen),
            last.map(|last| last.admin),
        )?;
        serve_flags.extend([
            flag_with("--listen", grpc.0.to_string()),
            flag_with("--admin-listen", admin.0.to_string()),
            flag_with("--state-dir", &folder),
            flag_with("--last-good", last_good),
        ]);
        serve_flags.extend((!is_set("log_format")).then(|| "--log-format=plain".into()));

        let gateway = self.gateway(&settings, &folder, reachable(grpc.0))?;
        if let Some(version) = EnvoyVersion::ask(&envoy) {
            if gateway.filter == FilterHost::Native {
                version.check_loads_native()?;
            }
            version.check_is_safe()?;
        }
        let home = settings.source.folder.canonicalize()?;
        let record = Record { home, grpc: reachable(grpc.0), admin: reachable(admin.0) };
        warnings(&settings).iter().for_each(|warning| eprintln!("warning: {warning}"));
        supervise(Plan {
            greeting: greeting(&settings, &gateway, &record),
            listens: [gateway.listen]
                .into_iter()
                .chain(gateway.tcp.iter().map(|tcp| tcp.listen))
                .collect(),
            envoy_admin: gateway.admin.clone(),
            certificates: gateway
                .certificate_files()
                .iter()
                .map(absolute)
                .collect::<Result<_, _>>()?,
            sds_folder: absolute(&gateway.sds_dir)?,
            bootstrap: gateway.render()?,
            folder,
            envoy,
            serve_flags,
            record,
        })
        .await
    }

    /// And whether it was made up from the flags.
    fn settings(&self) -> anyhow::Result<(Settings, bool)> {
        let usual = Some(Path::new(USUAL_FILE)).filter(|file| file.exists());
        let actors = match (&self.program[..], self.config.as_deref().or(usual)) {
            ([], Some(file)) => return Ok((Settings::load(file)?, false)),
            ([], None) if self.backend.is_some() => json!({}),
            ([], None) => bail!(
                "there is no {USUAL_FILE} here; write one, or name a program: rouse run -- python3 -m http.server {{port}}"
            ),
            (words, _) => {
                let command = match words {
                    [line] if line.contains(' ') => json!(line),
                    _ => json!(words),
                };
                json!({"app": {"command": command, "hosts": ["*"], "dir": env::current_dir()?, "ready": self.ready}})
            }
        };
        let text = format!("{:#}\n", json!({"actors": actors}));
        let settings = Settings::parse(Source::new(Path::new(USUAL_FILE), text)?)?;
        if let Some(Listing { name: Name::One(actor), spec, .. }) =
            settings.directory.listings().next()
            && let Platform::Command(command) = &spec.platform
            && let Some(problem) = missing_program(command, actor, spec)
        {
            bail!(problem);
        }
        Ok((settings, true))
    }

    fn envoy(&self) -> anyhow::Result<PathBuf> {
        let name = self.envoy.as_deref().unwrap_or(Path::new("envoy"));
        let found = which::which(name).ok().with_context(|| {
            format!(
                "cannot find the program `{}`. Rouse needs Envoy 1.37.6 or later: install it as described at \
                 https://www.envoyproxy.io/docs/envoy/latest/start/install. Then put it on PATH, or name it with --envoy or ENVOY_BIN",
                name.display()
            )
        });
        Ok(absolute(found?)?)
    }

    fn gateway(
        &self,
        settings: &Settings,
        folder: &Path,
        coordinator: SocketAddr,
    ) -> anyhow::Result<envoy_config::Flags> {
        let mut flags: Vec<OsString> = vec!["--directory".into()];
        flags.extend(self.listen.map(|listen| flag_with("--listen", listen.to_string())));
        flags.extend(self.wasm.iter().map(|wasm| flag_with("--wasm", wasm)));
        flags.extend(self.module.iter().map(|module| flag_with("--module", module)));
        let build = self.filter.and_then(|filter| clap::ValueEnum::to_possible_value(&filter));
        flags.extend(build.map(|build| flag_with("--filter", build.get_name())));
        let has = |key| settings.gateway.contains_key(key);
        // Inline, it would take Envoy longer to start.
        if self.wasm.is_none()
            && !has("wasm")
            && matches!(FilterHost::Wasm.find()?, Module::Embedded)
        {
            let module = folder.join(format!("filter-{}.wasm", state::digest(EMBEDDED)));
            state::replace(&module, EMBEDDED)?;
            flags.push(flag_with("--wasm", module));
        }
        let given: envoy_config::Flags = Part::Gateway.parse(settings, &flags)?;
        let hops = if given.listen.ip().is_loopback() { "1" } else { "0" };
        let defaults = [
            (has("coordinator"), flag_with("--coordinator", coordinator.to_string())),
            // Relative, since the path of a socket must be short.
            (has("admin"), "--admin=unix:envoy.sock".into()),
            (has("trusted_hops"), flag_with("--trusted-hops", hops)),
            (has("sds_dir"), flag_with("--sds-dir", folder.join("sds"))),
            (has("waiting_page"), "--waiting-page".into()),
            (has("max_hold") || has("fit_max_hold"), "--fit-max-hold".into()),
        ];
        flags.extend(defaults.into_iter().filter(|(is_set, _)| !is_set).map(|(_, flag)| flag));
        let mut gateway: envoy_config::Flags = Part::Gateway.parse(settings, &flags)?;
        gateway.is_supervised = !has("coordinator");
        gateway.is_for_run = true;
        if gateway.listen.port() == 0 {
            gateway.listen = TcpListener::bind(gateway.listen)?.local_addr()?;
        }
        Ok(gateway)
    }
}

/// An address, and what keeps it from any other run.
fn inner_port(
    set: Option<SocketAddr>,
    last: Option<SocketAddr>,
) -> anyhow::Result<(SocketAddr, Option<Port>)> {
    if let Some(address) = set.filter(|address| address.port() > 0) {
        return Ok((address, None));
    }
    let port = last.map_or_else(Port::free, |last| Ok(Port::given(last.port())))?;
    Ok((port.address(), Some(port)))
}

fn reachable(listen: SocketAddr) -> SocketAddr {
    if listen.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, listen.port()).into() } else { listen }
}

fn greeting(settings: &Settings, gateway: &envoy_config::Flags, record: &Record) -> String {
    let (scheme, port) =
        (if gateway.tls_cert.is_some() { "https" } else { "http" }, gateway.listen.port());
    let own = format!("{scheme}://{}/", reachable(gateway.listen));
    let line = |Listing { name, spec, .. }: &Listing| {
        let address = match spec.hosts.first()?.to_string().as_str() {
            "*" => own.clone(),
            host => format!("{scheme}://{host}:{port}/"),
        };
        Some(format!("  {name} is at {address}\n"))
    };
    let tcp =
        gateway.tcp.iter().map(|tcp| format!("  {} takes TCP at {}\n", tcp.endpoint, tcp.listen));
    let mut lines = tcp.chain(settings.directory.listings().filter_map(line));
    let shown: String = lines.by_ref().take(MOST_SHOWN).collect();
    let rest = match lines.count() {
        0 => String::new(),
        more => format!("  and {more} more, which `rouse check` lists\n"),
    };
    format!("Rouse is serving at {own}, with its status at http://{}/\n{shown}{rest}", record.admin)
}
