//! This module turns an actor's settings into the orders for a keeper, and into the digest that
//! shows whether those settings have changed since a program was started.

use rouse_catalog::{ActorSpec, DEFAULT_STOP_TIMEOUT, Listener, Words};
use rouse_proto::ActorId;
use rouse_system::{
    Digest, ProcessTag,
    keeper::{Orders, StopOrders},
};

use super::start::must_listen;
use crate::invocation::{as_written, invocation};

/// Returns the orders for a keeper that starts nothing and keeps no log. `spec` is `None` for a
/// program whose settings are not known, which is stopped in the default way.
pub fn orders(tag: ProcessTag, port: u16, spec: Option<(&ActorId, &ActorSpec)>) -> Orders {
    let stop = spec.map(|(actor, spec)| StopOrders {
        signal: spec.key(|keys| &keys.stop_signal).map(|signal| signal.0).unwrap_or_default(),
        command: spec
            .key(|keys| &keys.stop)
            .and_then(|stop| invocation(stop, actor, spec, port).ok()),
        shell: match spec.command() {
            Some(script @ Words::One(_)) => Some(as_written(script, actor, spec, port).words),
            _ => None,
        },
    });
    Orders {
        folder: None,
        invocation: None,
        is_job: spec.is_some_and(|(_, spec)| spec.is_job()),
        may_delegate: spec.is_some_and(|(_, spec)| {
            spec.listener() == Listener::Any || spec.key(|keys| &keys.stop).is_some()
        }),
        is_stopping: false,
        port: if spec.is_none_or(|(_, spec)| must_listen(spec)) { port } else { 0 },
        tag,
        log: None,
        stop_timeout: spec
            .and_then(|(_, spec)| spec.stop_timeout())
            .unwrap_or(DEFAULT_STOP_TIMEOUT),
        stop: stop.unwrap_or_default(),
    }
}

/// Returns a digest of the settings that the actor would be started with. A program whose digest
/// differs is started afresh if it is paused or has not become ready.
pub fn launch_digest(actor: &ActorId, spec: &ActorSpec, command: &Words) -> String {
    let run = as_written(command, actor, spec, spec.port().unwrap_or(0));
    let digest = Digest::default().texts(&run.words).path(&run.dir).count(run.env.len());
    let digest = run.env.iter().fold(digest, |digest, (name, value)| digest.text(name).text(value));
    // A key that is not given adds nothing, so the digests that the last release stored still hold.
    let files = spec.env_files().iter().map(String::as_str);
    files.chain(spec.user()).chain(spec.is_job().then_some("job")).fold(digest, Digest::text).name()
}
