//! The decisions' tests. They run natively, and as wasm32 under `wasm-bindgen-test`.

mod activity;
mod admit;
mod browsers;
mod cache;
mod clients_apart;
mod config;
mod directory;
mod formats;
mod mock;
mod ports_and_paths;
mod precedent;
mod wait;
mod worker;

use std::fmt::Debug;

use proptest::{
    prelude::*,
    test_runner::{self, RngAlgorithm, TestRng, TestRunner},
};
use serde_json::{Value, json};

use crate::{
    Millis,
    admit::{Admission, Arrival, readmit},
    cache::Place,
    config::Config,
    directory::Entry,
    headers::RequestHead,
    request::Request,
    route_metadata::RouteMetadata,
};

#[cfg(not(target_arch = "wasm32"))]
use core::prelude::v1::test as case;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as case;

const NOW: Millis = 1_000_000;
const HOST: (&str, &str) = (":authority", "a.demo.localhost");

/// Seeded, so that every run tries the same inputs.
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

fn parse_config(mut keys: Value) -> Result<Config, String> {
    keys.as_object_mut().unwrap().entry("coordinator").or_insert(json!({"cluster": "rouse"}));
    Config::parse(keys.to_string().as_bytes())
}

fn admit_on(route: &RouteMetadata, keys: Value, headers: &[(&str, impl AsRef<[u8]>)]) -> Admission {
    let config = parse_config(keys).unwrap();
    let pairs = headers.iter().map(|(name, value)| (name.as_bytes(), value.as_ref()));
    let head = RequestHead::read(pairs, config.actor_header.as_deref());
    if config.is_internal() {
        return readmit(&head, NOW);
    }
    let headers = &mock::Headers::new();
    let arrival = Arrival { config: &config, route, head: &head, headers, time: NOW };
    arrival.name().map_or_else(Admission::Refuse, |naming| {
        arrival.admit(&naming, &Entry { actor: naming.question.actor.clone(), ..Entry::default() })
    })
}

fn admit(keys: Value, headers: &[(&str, &str)]) -> Admission {
    admit_on(&RouteMetadata::default(), keys, headers)
}

#[track_caller]
fn served(admission: Admission) -> Request {
    match admission {
        Admission::Serve(request) => request,
        other => panic!("{other:?}"),
    }
}

fn place(address: &str) -> Place {
    Place { address: address.into(), ..Place::default() }
}

fn request_holding(hold: Millis) -> Request {
    served(admit(json!({}), &[HOST, ("x-rouse-hold-ms", &hold.to_string())]))
}
