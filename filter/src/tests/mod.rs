//! These are the filter's unit tests, and the helpers that they share. They run natively, and as
//! wasm32 under Node, where a `usize` has 32 bits as it does in Envoy.

mod activity;
mod addresses;
mod admission_cache;
mod admit;
mod browsers;
mod cache;
mod clients_apart;
mod config;
mod destinations;
mod directory;
mod existing_routes;
mod fail_open;
mod formats;
mod frames;
mod interception;
mod mock;
mod ports_and_paths;
mod recall;
mod shared_calls;
mod shortcuts;
mod spread;
mod tunnels;
mod wait;
mod worker;

use std::fmt::Debug;

use proptest::{
    prelude::*,
    test_runner::{self, RngAlgorithm, TestRng, TestRunner},
};
use rouse_proto::{
    Reason,
    filter_config::FilterConfig,
    v1::{Refusal, Route, wake_response::Outcome},
};
use serde_json::{Value, json};

use crate::{
    Millis,
    admit::{Admission, ArrivingRequest, readmit},
    cache::ActorLocation,
    directory::ResolvedActor,
    headers::RequestHead,
    request::ActorRequest,
    route_metadata::RouteMetadata,
    wire,
};

const NOW: Millis = 1_000_000;
const HOST: (&str, &str) = (":authority", "a.demo.localhost");

/// Runs a check on 500 generated inputs. The generator is seeded, so every run tries the same ones.
fn for_all<T: Debug>(inputs: impl Strategy<Value = T>, check: impl Fn(T)) {
    let rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let config = test_runner::Config { cases: 500, ..Default::default() };
    let result = TestRunner::new_with_rng(config, rng).run(&inputs, |input| {
        check(input);
        Ok(())
    });
    result.unwrap();
}

fn bytes() -> impl Strategy<Value = Vec<u8>> {
    let likely = prop::sample::select(b"0123456789mSH-./: ab".to_vec());
    prop::collection::vec(prop_oneof![4 => likely, 1 => any::<u8>()], 0..24)
}

fn parse_config(mut keys: Value) -> Result<FilterConfig, String> {
    keys.as_object_mut().unwrap().entry("coordinator").or_insert(json!({"cluster": "rouse"}));
    wire::parse_config(keys.to_string().as_bytes())
}

fn admit_on(route: &RouteMetadata, keys: Value, headers: &[(&str, impl AsRef<[u8]>)]) -> Admission {
    let config = parse_config(keys).unwrap();
    let pairs = headers.iter().map(|(name, value)| (name.as_bytes(), value.as_ref()));
    let head = RequestHead::read(pairs, config.actor_header.as_deref());
    if config.is_internal() {
        return readmit(&head, NOW);
    }
    let headers = &mock::Headers::new();
    let arrival = ArrivingRequest { config: &config, route, head: &head, headers, time: NOW };
    arrival.name().map_or_else(Admission::Refuse, |naming| {
        arrival.admit(
            &naming,
            &ResolvedActor { actor: naming.query.actor.clone(), ..ResolvedActor::default() },
        )
    })
}

fn admit(keys: Value, headers: &[(&str, &str)]) -> Admission {
    admit_on(&RouteMetadata::default(), keys, headers)
}

#[track_caller]
fn served(admission: Admission) -> ActorRequest {
    match admission {
        Admission::Serve(request) => request,
        other => panic!("{other:?}"),
    }
}

/// Returns a coordinator's word that an actor whose sleep Rouse manages has long been awake.
fn awake() -> Route {
    Route { address: "10.0.0.1:80".into(), valid_ms: 10_000, usable_ms: 10_000, ..Route::default() }
}

fn refusal(reason: Reason) -> Option<Outcome> {
    Some(Outcome::Refusal(Refusal { reason: reason.name().into(), ..Refusal::default() }))
}

fn location(address: &str) -> ActorLocation {
    ActorLocation { address: address.into(), ..ActorLocation::default() }
}

fn request_holding(hold: Millis) -> ActorRequest {
    served(admit(json!({}), &[HOST, ("x-rouse-hold-ms", &hold.to_string())]))
}
