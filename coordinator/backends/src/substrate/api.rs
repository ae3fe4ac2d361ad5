//! This module hides what differs between versions of Substrate's API from `SubstrateBackend`, by
//! decoding each version's replies into one [`SubstrateState`]. A new version needs a variant of
//! `SubstrateApi`, its cases here, and a message in `ateapi.proto`.

use std::{fmt, net::IpAddr};

use prost::Message;
use rouse_catalog::values::SubstrateApi;
use rouse_core::{Failure, Fault, Page};
use rouse_proto::ActorId;

use super::wire;

/// The state of an actor in Substrate, reduced to the cases that Rouse tells apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SubstrateState {
    /// The actor runs on the worker with this address. The string is the name in the worker's
    /// certificate, if that is known.
    Running(IpAddr, Option<String>),
    /// The actor is resuming, suspended or paused, so a resume can go ahead.
    Stopped,
    /// The actor is being suspended. Only a call to SuspendActor ends this state, so it lasts if
    /// such a call was cut off.
    Suspending,
    /// The actor is pausing or reverting.
    Changing,
    /// The actor has crashed or is being deleted, as the text says.
    Broken(String),
}

/// Returns the full name of the gRPC service in this version.
pub fn service(api: SubstrateApi) -> &'static str {
    if api == SubstrateApi::V1 { "substrate.ateapi.v1.Control" } else { "ateapi.Control" }
}

/// Returns a version whose gRPC service has a different name from this version's.
pub(super) fn other_generation(api: SubstrateApi) -> SubstrateApi {
    if api == SubstrateApi::V1 { SubstrateApi::V2026_08 } else { SubstrateApi::V1 }
}

/// Returns what FAILED_PRECONDITION means in this version, for an actor that is not changing state.
pub(super) fn failed_precondition(api: SubstrateApi) -> Fault {
    if api == SubstrateApi::V2026_07 { Fault::Full } else { Fault::Broken }
}

/// Decodes an actor, as GetActor returns it. If the bytes fit another version of the same service,
/// the failure names that version.
pub fn decode_actor(api: SubstrateApi, bytes: &[u8]) -> Result<SubstrateState, Failure> {
    read_actor(api, bytes).map_err(|what| {
        let fits = |other: &SubstrateApi| {
            service(*other) == service(api) && read_actor(*other, bytes).is_ok()
        };
        let right = [SubstrateApi::V2026_07, SubstrateApi::V2026_08].into_iter().find(fits);
        version_mismatch(api, right, what)
    })
}

fn read_actor(api: SubstrateApi, bytes: &[u8]) -> Result<SubstrateState, String> {
    let fields = match api {
        SubstrateApi::V1 => {
            return read_v1(wire::ActorV1::decode(bytes).map_err(|e| e.to_string())?);
        }
        SubstrateApi::V2026_07 => wire::Actor202607::decode(bytes).map(|a| (a.state, a.worker_ip)),
        SubstrateApi::V2026_08 => wire::Actor202608::decode(bytes).map(|actor| {
            let status = actor.status.unwrap_or_default();
            (status.state, status.worker.unwrap_or_default().ip)
        }),
    };
    let (state, ip) = fields.map_err(|error| error.to_string())?;
    match state {
        2 => running(&[ip], String::new()),
        1 | 4 | 6 => Ok(SubstrateState::Stopped),
        3 => Ok(SubstrateState::Suspending),
        5 => Ok(SubstrateState::Changing),
        7 => Ok(SubstrateState::Broken("CRASHED".into())),
        8 if api == SubstrateApi::V2026_08 => Ok(SubstrateState::Broken("DELETING".into())),
        9 if api == SubstrateApi::V2026_08 => Ok(SubstrateState::Changing),
        other => Err(format!("its state is {other}")),
    }
}

/// Decodes the reply to ResumeActor or SuspendActor.
pub fn decode_response(api: SubstrateApi, bytes: &[u8]) -> Result<SubstrateState, Failure> {
    let response =
        wire::ActorResponse::decode(bytes).map_err(|error| version_mismatch(api, None, error))?;
    decode_actor(api, &response.actor)
}

/// Returns the running actors in a reply to ListActors, which Rouse calls only on `v1`.
pub fn decode_page(api: SubstrateApi, bytes: &[u8]) -> Result<Page, Failure> {
    let page = wire::ListActorsResponse::decode(bytes)
        .map_err(|error| version_mismatch(api, None, error))?;
    let id_if_running = |mut actor: wire::ActorV1| {
        let wire::ObjectRef { atespace, name } = actor.metadata.take()?;
        let runs = matches!(read_v1(actor), Ok(SubstrateState::Running(..)));
        ActorId::from_parts(Some(&atespace), &name).ok().filter(|_| runs)
    };
    let cursor = Some(page.next_page_token).filter(|token| !token.is_empty());
    Ok(Page { actors: page.actors.into_iter().filter_map(id_if_running).collect(), cursor })
}

/// Returns the failure for an ateapi that does not run the version that `--substrate-api` names.
/// `right` is the version that its reply does fit, if that is known.
pub(super) fn version_mismatch(
    api: SubstrateApi,
    right: Option<SubstrateApi>,
    what: impl fmt::Display,
) -> Failure {
    let fix = match right {
        Some(right) => format!("use --substrate-api {right}, for both serve and envoy-config"),
        None => "set it to the version that ateapi runs".into(),
    };
    let cause = format!("ateapi does not fit --substrate-api {api}; {fix} ({what})");
    Failure::new(Fault::Broken, cause).with_advice(true)
}

fn read_v1(actor: wire::ActorV1) -> Result<SubstrateState, String> {
    let status = actor.status.unwrap_or_default();
    let (worker, crash) = (status.worker.unwrap_or_default(), status.crash.unwrap_or_default());
    match status.state {
        2 => running(&worker.ips, worker.identity),
        1 | 4 => Ok(SubstrateState::Stopped),
        3 => Ok(SubstrateState::Suspending),
        5 if crash.message.is_empty() => Ok(SubstrateState::Broken("CRASHED".into())),
        5 => Ok(SubstrateState::Broken(format!("CRASHED: {}", crash.message))),
        6 => Ok(SubstrateState::Broken("DELETING".into())),
        7 => Ok(SubstrateState::Changing),
        other => Err(format!("its state is {other}")),
    }
}

fn running(ips: &[String], identity: String) -> Result<SubstrateState, String> {
    let ip = ips.iter().find_map(|ip| ip.parse().ok()).ok_or("it runs but has no worker IP")?;
    // Envoy reads the identity as a comma-separated list, so a comma would make it several names.
    if identity.contains(',') {
        return Err("its worker's identity has a comma".into());
    }
    Ok(SubstrateState::Running(ip, Some(identity).filter(|identity| !identity.is_empty())))
}

#[cfg(test)]
mod tests {
    use rouse_proto::Reason;

    use super::{SubstrateApi as Api, *};

    const APIS: [Api; 3] = [Api::V2026_07, Api::V2026_08, Api::V1];

    fn fixture(api: Api, name: &str) -> Vec<u8> {
        let root = env!("CARGO_MANIFEST_DIR");
        std::fs::read(format!("{root}/../../tests/fixtures/substrate/{api}/{name}.bin")).unwrap()
    }

    #[test]
    fn every_state_is_decoded() {
        let broken = |state: &str| SubstrateState::Broken(state.into());
        let identity = "spiffe://cluster.local/ns/pool/sa/worker";
        for api in APIS {
            let running = SubstrateState::Running(
                [10, 0, 0, 7].into(),
                (api == Api::V1).then(|| identity.into()),
            );
            assert_eq!(decode_response(api, &fixture(api, "resume-response")), Ok(running.clone()));
            let mut states = vec![
                ("running", running),
                ("resuming", SubstrateState::Stopped),
                ("suspended", SubstrateState::Stopped),
                ("suspending", SubstrateState::Suspending),
            ];
            states.extend(match api {
                Api::V1 => [
                    ("crashed", broken("CRASHED: out of memory")),
                    ("reverting", SubstrateState::Changing),
                    ("running-ipv6", SubstrateState::Running("fd00::7".parse().unwrap(), None)),
                ],
                _ => [
                    ("crashed", broken("CRASHED")),
                    ("paused", SubstrateState::Stopped),
                    ("pausing", SubstrateState::Changing),
                ],
            });
            states.extend((api != Api::V2026_07).then(|| ("deleting", broken("DELETING"))));
            for (name, state) in states {
                assert_eq!(decode_actor(api, &fixture(api, name)), Ok(state), "{api} {name}");
            }
        }
        let page = decode_page(Api::V1, &fixture(Api::V1, "list-response")).unwrap();
        assert_eq!(
            (page.actors, page.cursor),
            (vec!["demo/a".parse().unwrap()], Some("next".into()))
        );
    }

    #[test]
    fn the_other_versions_reply_is_never_a_route() {
        for (api, other) in
            APIS.into_iter().flat_map(|api| APIS.map(|other| (api, other))).filter(|(a, b)| a != b)
        {
            for name in ["running", "suspended", "crashed"] {
                let failure = decode_actor(api, &fixture(other, name)).unwrap_err();
                assert_eq!(failure.reason(), Reason::ActorFailed);
                assert!(failure.cause.contains("--substrate-api"), "{failure}");
            }
        }
    }
}
