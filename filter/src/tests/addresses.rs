//! These tests cover the shards for many addresses, and logins at an address that is new to Envoy.

use std::collections::BTreeMap;

use super::{mock::Envoy, *};
use crate::addresses::Addresses;

fn address(number: u32) -> String {
    format!("10.0.{}.{}:80", number / 256, number % 256)
}

#[test]
fn the_first_addresses_need_no_shard_and_the_rest_are_spread_and_keep_their_places() {
    let mut addresses = Addresses::default();
    let mut place_all = |now| -> Vec<_> {
        (0..5000).map(|number| addresses.place(&address(number), 4, now).shard).collect()
    };
    let shards = place_all(NOW);
    assert!(shards[..1000].iter().all(|shard| *shard == 0));
    let mut sizes = BTreeMap::new();
    shards.iter().for_each(|shard| *sizes.entry(*shard).or_insert(0) += 1);
    assert!(sizes.keys().copied().eq(0..=4), "{sizes:?}");
    assert!(sizes.values().all(|size| (900..=1100).contains(size)), "{sizes:?}");
    assert_eq!(place_all(NOW + 59_000), shards);
    assert_eq!(addresses.place(&address(4999), 4, NOW + 120_000).shard, 0);
}

#[test]
fn a_gateway_without_shards_names_none() {
    let mut addresses = Addresses::default();
    assert!((0..2000).all(|number| addresses.place(&address(number), 0, NOW).shard == 0));
}

#[test]
fn a_login_goes_on_at_a_new_address_only_once_envoy_has_had_time_to_note_it() {
    let envoy = &mut Envoy::with(json!({"replay": {"listener": "outer"}}));
    let login = [HOST, ("authorization", "NTLM YQ==")];
    let first = envoy.request(&login);
    envoy.answer(Some(Outcome::Route(awake())));
    let (second, ordinary) = (envoy.request(&login), envoy.request(&[HOST]));
    envoy.answer(Some(Outcome::Route(awake())));
    let paused = [first, second, ordinary].map(|id| envoy.stream(id).is_paused);
    assert_eq!(paused, [false, true, false]);

    envoy.pass(200);
    envoy.answer(Some(Outcome::Route(awake())));
    let third = envoy.request(&login);
    assert!(!envoy.stream(second).is_paused && !envoy.stream(third).is_paused);
}
