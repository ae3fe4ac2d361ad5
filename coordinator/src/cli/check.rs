//! The command `rouse check`, which validates a `rouse.yaml` and lists its actors without starting
//! anything. The catalog crate parses the file, and `sections` parses its `gateway` and
//! `coordinator` keys. `rouse run` prints the same [`warnings`] when it starts.

use std::{net::SocketAddr, path::PathBuf};

use jiff::Timestamp;
use rouse_backends::{missing_executable, missing_program, unset_macro};
use rouse_catalog::{
    Awake, BusyCheck, Directory, ListedName, Listing, Platform, Problem, Settings, SleepMode,
    default_file,
};
use rouse_core::Idle;
use rouse_gateway::GatewayConfig;
use rouse_proto::ActorId;
use rouse_system::Account;
use serde_json::json;

use super::{sections::ConfigSection, serve::CoordinatorConfig, table::table};

/// The flags of `rouse check`.
#[derive(clap::Args)]
pub struct CheckFlags {
    /// The file to check [default: ./rouse.yaml, or ./rouse.yml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Print the file's JSON Schema, for editors
    #[arg(long, exclusive = true)]
    schema: bool,
}

impl CheckFlags {
    /// Validates the file, and returns its actors as a table or as JSON. With `--schema`, it
    /// returns the file's JSON Schema instead and reads no file.
    pub fn run(self) -> anyhow::Result<String> {
        if self.schema {
            let mut schema = rouse_catalog::schema();
            for section in ConfigSection::ALL {
                schema["properties"][section.key()] = section.schema();
            }
            return Ok(format!("{schema:#}\n"));
        }
        let settings = Settings::load(self.config.as_deref().unwrap_or(default_file()))?;
        let mut gateway: GatewayConfig = ConfigSection::Gateway.read(&settings)?;
        gateway.add_actors(&settings.directory);
        gateway.check()?;
        ConfigSection::Coordinator.read::<CoordinatorConfig>(&settings)?.check(&settings)?;
        if let Some(problem) = settings.directory.listings().find_map(lacks_user_or_variables) {
            return Err(settings.source.explain(problem));
        }
        let warnings = warnings(&settings, gateway.listen);
        let rows = settings.directory.listings().map(|Listing { name, spec, .. }| {
            let tcp = spec.tcp.map(|listen| format!("tcp://{listen}"));
            let hosts: Vec<_> = spec.hosts.iter().map(ToString::to_string).chain(tcp).collect();
            let runs = match &spec.platform {
                Platform::Command(words) => words.all().join(" "),
                Platform::Container(name) => format!("the container {name}"),
                Platform::Http(url) => url.to_string(),
                Platform::Default => "the coordinator's backend".into(),
            };
            (name.to_string(), hosts, runs, spec.awake().map(next_window))
        });
        if self.json {
            let describe = |(actor, hosts, runs, awake): (_, _, _, Option<String>)| {
                let mut described = json!({"actor": actor, "hosts": hosts, "runs": runs});
                awake.into_iter().for_each(|awake| described["awake"] = awake.into());
                described
            };
            let actors: Vec<_> = rows.map(describe).collect();
            return Ok(format!("{}\n", json!({"actors": actors, "warnings": warnings})));
        }
        warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        let schedules = rows.clone().filter_map(|(actor, _, _, awake)| Some([actor, awake?]));
        let schedules: Vec<_> = schedules.collect();
        let rows = rows.map(|(actor, hosts, runs, _)| [actor, hosts.join(", "), runs]);
        let mut text = table(["ACTOR", "HOSTS", "RUNS"], rows);
        if !schedules.is_empty() {
            text += &format!("\n{}", table(["ACTOR", "AWAKE"], schedules.into_iter()));
        }
        Ok(text)
    }
}

/// Describes the window that is open, or else the next one.
fn next_window(awake: &Awake) -> String {
    let now = Timestamp::now();
    match awake.next_span(now) {
        None => "always".into(),
        Some(span) if awake.opened(now).is_some() => format!("now, from {span}"),
        Some(span) => format!("next from {span}"),
    }
}

/// Returns up to ten warnings about settings that will cause trouble for one actor. Each warning
/// names its line in the file. `gateway` is the address at which clients reach Rouse.
pub fn warnings(settings: &Settings, gateway: SocketAddr) -> Vec<String> {
    const MOST: usize = 10;
    let directory = &settings.directory;
    let problems = directory.listings().flat_map(|listing| {
        let fatal = lacks_user_or_variables(listing).or_else(|| cannot_start(listing));
        [
            fatal,
            has_gateways_port(listing, gateway),
            cannot_be_asked(listing),
            has_unset_macro(listing),
            outlives_its_need(listing, directory),
        ]
        .into_iter()
        .flatten()
    });
    problems.take(MOST).map(|problem| settings.source.explain(problem).to_string()).collect()
}

/// Returns an actor to try a listing's keys with. For a family that has no `names`, the name is made
/// up, and the second value says so.
fn sample(Listing { name, spec, .. }: &Listing) -> Option<(ActorId, bool)> {
    match (name, spec.names.iter().flatten().next()) {
        (ListedName::One(actor), _) | (_, Some(actor)) => Some((actor.clone(), false)),
        (ListedName::Family { space }, None) => {
            Some((ActorId::from_parts(space.as_deref(), "name").ok()?, true))
        }
    }
}

/// Returns a problem if an actor's `user` does not exist, or its `env_file` is missing or malformed.
/// What depends on a name that only a client will give is not checked.
fn lacks_user_or_variables(listing @ Listing { key, spec, .. }: &Listing) -> Option<Problem> {
    let (has_own_user, has_own_file) =
        (spec.has_own(|keys| &keys.user), spec.has_own(|keys| &keys.env_file));
    let (first, is_made_up) =
        sample(listing).filter(|_| spec.command().is_some() || has_own_user || has_own_file)?;
    let problem = |is_own, setting, fix| match is_own {
        true => Problem::new(&["actors", key, setting], fix),
        false => Problem::new(&["defaults", setting], fix),
    };
    let is_open = |text: &str| is_made_up && text.contains("{name}");
    let has_open_user = spec.user().is_some_and(is_open);
    let has_open_file = spec
        .env_files()
        .iter()
        .any(|path| is_open(path) || (has_open_user && path.starts_with('~')));
    let check = |actor: &ActorId| {
        let account = if has_open_user { Ok(None) } else { spec.account_of(actor) };
        let account = account.map_err(|fix| problem(has_own_user, "user", fix))?;
        let given = ["PORT", "ROUSE_ACTOR"].map(|name| (name.into(), "1".into()));
        let own = account
            .iter()
            .flat_map(Account::variables)
            .chain(spec.env.clone())
            .chain(given)
            .collect();
        let read = (!has_open_file).then(|| spec.read_env_files(actor, account.as_ref(), &own));
        read.transpose().map_err(|fix| problem(has_own_file, "env_file", fix))
    };
    [&first]
        .into_iter()
        .chain(spec.names.iter().flatten().skip(1))
        .find_map(|actor| check(actor).err())
}

/// Returns a problem if a command's working folder or its program does not exist, or if this user
/// may not run it as its `user`.
fn cannot_start(Listing { key, name, spec }: &Listing) -> Option<Problem> {
    let ListedName::One(actor) = name else { return None };
    let (command, dir) = (spec.command()?, spec.dir_of(actor));
    let forbidden =
        spec.account_of(actor).ok()?.and_then(|account| account.check_is_usable().err());
    let (setting, fix) = match (forbidden, dir.is_dir()) {
        (Some(fix), _) => ("user", fix),
        (None, true) => match missing_program(command, actor, spec) {
            Some(fix) => ("command", fix),
            None => ("stop", missing_program(spec.key(|keys| &keys.stop)?, actor, spec)?),
        },
        (None, false) => ("dir", format!("{} is not a folder", dir.display())),
    };
    Some(Problem::new(&["actors", key, setting], fix))
}

/// Returns a problem if a program is to listen on the port that the gateway has. Both often default
/// to 8080. A gateway on an outside address leaves the port free on loopback, where programs listen.
fn has_gateways_port(Listing { key, spec, .. }: &Listing, gateway: SocketAddr) -> Option<Problem> {
    let covers_loopback = gateway.ip().is_loopback() || gateway.ip().is_unspecified();
    spec.command().and(spec.port()).filter(|port| covers_loopback && *port == gateway.port())?;
    let fix = format!(
        "Rouse itself listens at {gateway}; give the program another port, or move Rouse with `listen` under `gateway`"
    );
    Some(Problem::new(&["actors", key, "port"], fix))
}

/// Returns a problem if `busy` runs a program that does not exist, as a path that lacks `http:` does.
fn cannot_be_asked(listing @ Listing { key, spec, .. }: &Listing) -> Option<Problem> {
    let (ListedName::One(actor), BusyCheck::Command(command)) = (&listing.name, spec.busy()?)
    else {
        return None;
    };
    let missing = missing_executable(&command, actor, spec)?;
    let fix =
        format!("{missing}, so the actor never sleeps; to ask it over HTTP, write http:/PATH");
    Some(Problem::new(&["actors", key, "busy"], fix))
}

/// Returns a problem if `command` or `stop` has a `${…}` that nothing sets.
fn has_unset_macro(listing @ Listing { key, spec, .. }: &Listing) -> Option<Problem> {
    let (actor, _) = sample(listing)?;
    [("command", spec.command()), ("stop", spec.key(|keys| &keys.stop))].into_iter().find_map(
        |(setting, command)| {
            Some(Problem::new(&["actors", key, setting], unset_macro(command?, &actor, spec)?))
        },
    )
}

/// Returns a problem if an actor sleeps by pausing while one of its needs sleeps by stopping.
fn outlives_its_need(
    Listing { key, spec, .. }: &Listing,
    directory: &Directory,
) -> Option<Problem> {
    let is_stopped = |need: &&ListedName| {
        directory.listing(need).is_some_and(|Listing { spec: need, .. }| {
            need.sleep() == SleepMode::Stop
                && !need.is_job()
                && need.own_idle() != Some(Idle::Never)
        })
    };
    let need = spec.needs.iter().filter(|_| spec.sleep() == SleepMode::Pause).find(is_stopped)?;
    let fix = format!(
        "it is paused while `{need}` is stopped, so it wakes with connections to a process that is gone; give `{need}` `sleep: pause` too"
    );
    Some(Problem::new(&["actors", key, "needs"], fix))
}
