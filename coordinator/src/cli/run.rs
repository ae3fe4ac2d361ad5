//! The command `rouse run`. This module turns the flags and `rouse.yaml` into a [`RunConfig`], with
//! a state folder, ports, an Envoy bootstrap and the arguments of `rouse serve`. It then calls
//! [`supervise`], which starts the processes and keeps them running.

use std::{
    env,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf, absolute},
};

use anyhow::{Context, bail};
use rouse_backends::missing_program;
use rouse_catalog::{ListedName, Listing, Platform, Settings, Source, default_file, values};
use rouse_gateway::{
    AdminAddress, GatewayConfig,
    module::{FilterHost, FilterModule, installed_folder},
    version::EnvoyVersion,
};
use rouse_proto::HostPattern;
use rouse_system::{Digest, Port, state};
use serde_json::json;

use super::{
    check::warnings,
    operator_token::make_token,
    sections::{ConfigSection, flag_with},
    serve::CoordinatorConfig,
};
use crate::{
    run::{LAST_GOOD_FILE, RunConfig, RunInfo, StateFolder, supervise},
    server::sign_in,
};

const DEFAULT_FILE: &str = "rouse.yaml";
/// The file in the state folder that holds a config which was generated from the flags.
const GENERATED_FILE: &str = "from-the-command-line.yaml";
/// The most lines about actors in the banner that is printed at the start.
const MOST_SHOWN: usize = 20;

/// The flags of `rouse run`.
#[derive(clap::Args)]
pub struct RunFlags {
    /// The rouse.yaml to run, which may be called rouse.yml [default: ./rouse.yaml]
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
    /// What runs the actors that have no `command`, `container` or `backend`
    #[arg(long, value_name = "URL", conflicts_with = "program")]
    backend: Option<String>,
    /// The Envoy to run, in place of the one that came with Rouse
    ///
    /// It must be 1.37.6, 1.38.4, 1.39.1 or later. The packages have one in libexec/rouse, and only
    /// if that is missing does the default apply. [default: envoy, from PATH]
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
    /// Where the run keeps its files [default: one for each config, in the user's state folder]
    ///
    /// That folder is $XDG_STATE_HOME/rouse, or else ~/.local/state/rouse.
    #[arg(long, env = "ROUSE_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// A file with the operator's token, which the status page's buttons and programs' output need
    /// [default: a new token for each run, in the state folder]
    #[arg(long, env = "ROUSE_OPERATOR_TOKEN_FILE", value_name = "FILE")]
    operator_token_file: Option<PathBuf>,
    /// A program to run as one actor, `app`, for every host. {port} is filled in, and PORT is set
    #[arg(last = true, conflicts_with = "config")]
    program: Vec<String>,
}

impl RunFlags {
    /// Locks the state folder, and runs Envoy and a coordinator until SIGTERM or SIGINT.
    pub async fn run(self) -> anyhow::Result<()> {
        let (settings, is_generated) = self.settings()?;
        let mut serve_flags = vec![flag_with("--config", &settings.source.path)];
        serve_flags.extend(self.idle.iter().map(|idle| flag_with("--idle", idle)));
        serve_flags.extend(self.backend.iter().map(|url| flag_with("--backend", url)));
        let mut serve: CoordinatorConfig = ConfigSection::Coordinator.read(&settings)?;
        serve.backend.backend = self.backend.clone().or(serve.backend.backend);
        serve.check(&settings)?;
        let envoy = self.envoy()?;

        let folder = absolute(match self.state_dir.as_ref().or(serve.state_dir.as_ref()) {
            Some(folder) => folder.clone(),
            None if is_generated => {
                let digest = Digest::default().path(&env::current_dir()?).texts(&self.program);
                state::home()?.join(digest.texts(self.backend.as_slice()).name())
            }
            None => state::folder_for(&settings.source.path)?,
        })?;
        let lock = state::occupy(&folder)?;
        let last_good = folder.join(LAST_GOOD_FILE);
        let unwritable = || format!("--state-dir: cannot write in {}", folder.display());
        state::replace(&last_good, &settings.source.text).with_context(unwritable)?;
        if is_generated {
            state::replace(&folder.join(GENERATED_FILE), &settings.source.text)?;
            serve_flags[0] = flag_with("--config", folder.join(GENERATED_FILE));
        }

        // The last run's ports are used again, since an Envoy that has outlived that run can be
        // kept only if its bootstrap does not change.
        let last = RunInfo::left_in(&folder);
        let is_set = |key: &str| {
            settings.coordinator.contains_key(key)
                || env::var_os(format!("ROUSE_{}", key.to_uppercase())).is_some()
        };
        let given = |key, address| is_set(key).then_some(address);
        let grpc = inner_port(given("listen", serve.listen), last.as_ref().map(|run| run.grpc))?;
        let admin =
            inner_port(given("admin_listen", serve.admin_listen), last.map(|run| run.admin))?;
        serve_flags.extend([
            flag_with("--listen", grpc.0.to_string()),
            flag_with("--admin-listen", admin.0.to_string()),
            flag_with("--state-dir", &folder),
            flag_with("--last-good", last_good),
            "--supervised".into(),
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
        let (token_file, new_token) = match self.operator_token_file.or(serve.operator_token_file) {
            Some(file) => (absolute(file)?, None),
            None => make_token(&folder).map(|(file, token)| (file, Some(token)))?,
        };
        serve_flags.push(flag_with("--operator-token-file", &token_file));
        let actor_url =
            format!("{}://{}:{}", scheme(&gateway), HostPattern::DEFAULT, gateway.listen.port());
        serve_flags.extend((!is_set("actor_url")).then(|| flag_with("--actor-url", actor_url)));
        let (grpc_address, admin_address) = (reachable(grpc.0), reachable(admin.0));
        let info = RunInfo {
            home,
            grpc: grpc_address,
            admin: admin_address,
            token_file: Some(token_file),
        };
        warnings(&settings, gateway.listen)
            .iter()
            .for_each(|warning| eprintln!("warning: {warning}"));
        let tcp_listens = gateway.tcp.iter().map(|tcp| tcp.listen);
        let certificates = gateway.tls.certificate_files();
        supervise(RunConfig {
            banner: banner(&settings, &gateway, admin_address)
                + &sign_in_line(admin_address, new_token),
            listens: [gateway.listen].into_iter().chain(tcp_listens).collect(),
            envoy_admin: gateway.admin.clone(),
            certificates: certificates.iter().map(absolute).collect::<Result<_, _>>()?,
            sds_folder: absolute(&gateway.tls.sds_dir)?,
            bootstrap: gateway.render()?,
            folder: StateFolder::new(folder, lock),
            envoy,
            serve_flags,
            info,
        })
        .await
    }

    /// Returns the settings to run with, and whether they were generated from the flags instead of
    /// being read from a file.
    fn settings(&self) -> anyhow::Result<(Settings, bool)> {
        let default = Some(default_file()).filter(|file| file.exists());
        let actors = match (&self.program[..], self.config.as_deref().or(default)) {
            ([], Some(file)) => return Ok((Settings::load(file)?, false)),
            ([], None) if self.backend.is_some() => json!({}),
            ([], None) => bail!(
                "there is no {DEFAULT_FILE} here; write one, or name a program: rouse run -- python3 -m http.server {{port}}"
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
        let settings = Settings::parse(Source::new(Path::new(DEFAULT_FILE), text)?)?;
        if let Some(Listing { name: ListedName::One(actor), spec, .. }) =
            settings.directory.listings().next()
            && let Platform::Command(command) = &spec.platform
            && let Some(problem) = missing_program(command, actor, spec)
        {
            bail!(problem);
        }
        Ok((settings, true))
    }

    /// Returns the absolute path of the Envoy program: the one that `--envoy` or `ENVOY_BIN` names,
    /// or else the one that was installed with Rouse, or else the one on `PATH`.
    fn envoy(&self) -> anyhow::Result<PathBuf> {
        let packaged =
            Some(installed_folder("libexec")?.join("envoy")).filter(|path| path.exists());
        let name = self.envoy.as_deref().or(packaged.as_deref()).unwrap_or(Path::new("envoy"));
        let found = which::which(name).ok().with_context(|| {
            format!(
                "cannot find the program `{}`. Rouse needs Envoy 1.37.6 or later: install it as described at \
                 https://www.envoyproxy.io/docs/envoy/latest/start/install. Then put it on PATH, or name it with --envoy or ENVOY_BIN",
                name.display()
            )
        });
        Ok(absolute(found?)?)
    }

    /// Returns the gateway's settings: the file's `gateway` section, overridden by the flags and
    /// completed with the defaults of `rouse run`.
    fn gateway(
        &self,
        settings: &Settings,
        folder: &Path,
        coordinator: SocketAddr,
    ) -> anyhow::Result<GatewayConfig> {
        let mut gateway: GatewayConfig = ConfigSection::Gateway.read(settings)?;
        gateway.add_actors(&settings.directory);
        gateway.listen = self.listen.unwrap_or(gateway.listen);
        gateway.filter = self.filter.unwrap_or(gateway.filter);
        gateway.module = self.module.clone().or(gateway.module);
        gateway.wasm = self.wasm.clone().or(gateway.wasm);
        // Envoy would take longer to start with the module inside its config.
        if gateway.wasm.is_none()
            && let FilterModule::Embedded(bytes) =
                FilterHost::Wasm.find(gateway.watches_tunnels())?
        {
            let module =
                folder.join(format!("filter-{}.wasm", Digest::default().bytes(bytes).name()));
            state::replace(gateway.wasm.insert(module), bytes)?;
        }
        // The settings below are the defaults of `rouse run`, for keys that the file leaves out.
        let has = |key| settings.gateway.contains_key(key);
        if !has("coordinator") {
            gateway.coordinator = vec![coordinator.into()];
        }
        if !has("admin") {
            // The path is relative, since that of a socket must be short.
            gateway.admin = AdminAddress::Socket("envoy.sock".into());
        }
        if !has("sds_dir") {
            gateway.tls.sds_dir = folder.join("sds");
        }
        gateway.trusted_hops.get_or_insert(gateway.listen.ip().is_loopback().into());
        gateway.waiting_page |= !has("waiting_page");
        gateway.fit_max_hold |= !has("max_hold") && !has("fit_max_hold");
        gateway.is_supervised = !has("coordinator");
        gateway.is_for_run = true;
        if gateway.listen.port() == 0 {
            gateway.listen = TcpListener::bind(gateway.listen)?.local_addr()?;
        }
        Ok(gateway)
    }
}

/// Chooses the address of one of the coordinator's ports: the one that the user `set`, or else the
/// `last` run's port, or else a free one. Unless the user set it, the address comes with a
/// reservation that keeps other runs from choosing the same port.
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

/// Returns the address at which a client on this machine reaches a listener.
fn reachable(listen: SocketAddr) -> SocketAddr {
    if listen.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, listen.port()).into() } else { listen }
}

fn scheme(gateway: &GatewayConfig) -> &'static str {
    if gateway.tls.tls_cert.is_some() { "https" } else { "http" }
}

/// Returns the banner's last line, whose link holds the token that this run has made. The line is left
/// out of systemd's journal, which would keep it and let others read it.
fn sign_in_line(admin: SocketAddr, new_token: Option<String>) -> String {
    let link = new_token
        .filter(|_| !writes_to_journal())
        .map(|token| sign_in::link(&admin.into(), &token));
    link.map(|link| format!("To use the status page's buttons, open {link}\n")).unwrap_or_default()
}

/// Returns whether standard output is the stream that systemd names in `JOURNAL_STREAM`. A desktop's
/// terminal can inherit that variable, so its presence alone says nothing.
fn writes_to_journal() -> bool {
    let stream =
        rustix::fs::fstat(std::io::stdout()).map(|own| format!("{}:{}", own.st_dev, own.st_ino));
    stream.is_ok_and(|own| env::var("JOURNAL_STREAM") == Ok(own))
}

/// Returns the text that tells the user where Rouse and each of its actors can be reached.
fn banner(settings: &Settings, gateway: &GatewayConfig, admin: SocketAddr) -> String {
    let (scheme, port) = (scheme(gateway), gateway.listen.port());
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
    format!("Rouse is serving at {own}, with its status at http://{admin}/\n{shown}{rest}")
}
