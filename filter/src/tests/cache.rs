use std::{collections::BTreeMap, hash::BuildHasher, sync::Arc};

use rouse_proto::Endpoint;

use super::*;
use crate::{
    cache::{REFRESH_INTERVAL, RouteCache, RouteTarget},
    tables::{self, Hashing},
};

fn actor(number: u8) -> Endpoint {
    format!("demo/n{number}").parse().unwrap()
}

fn put(cache: &mut RouteCache, number: u8, address: &str, valid_until: Millis, now: Millis) {
    let target = Arc::new(RouteTarget::new(
        &actor(number).actor,
        location(address),
        &parse_config(json!({})).unwrap(),
        0,
    ));
    cache.put(&actor(number), target, valid_until, now, &mut fastrand::Rng::with_seed(now));
}

fn cache_of(capacity: usize) -> RouteCache {
    RouteCache::new(capacity.try_into().unwrap())
}

#[test]
fn a_busy_route_asks_for_one_refresh_in_good_time() {
    let mut cache = cache_of(1);
    put(&mut cache, 0, "old", NOW + 5000, NOW);
    let asked: Vec<_> =
        (NOW..NOW + 4900).filter(|now| cache.get(&actor(0), *now).unwrap().wants_refresh).collect();
    assert!((NOW + 2400..=NOW + 3750).contains(&asked[0]), "{asked:?}");
    assert!(asked.windows(2).all(|pair| pair[1] - pair[0] == REFRESH_INTERVAL), "{asked:?}");
}

#[test]
fn a_failure_at_an_old_address_leaves_the_new_route_alone() {
    let mut cache = cache_of(1);
    put(&mut cache, 0, "new", NOW + 5000, NOW);
    cache.remove_address(&actor(0), "old");
    assert!(cache.get(&actor(0), NOW).is_some());
    cache.remove_address(&actor(0), "new");
    assert!(cache.get(&actor(0), NOW).is_none());
}

#[test]
fn a_bookmark_ends_with_its_route_while_another_request_still_has_the_target() {
    let ends: [fn(&mut RouteCache); 4] = [
        |cache| cache.remove(&actor(0)),
        |cache| cache.remove_address(&actor(0), "old"),
        |cache| put(cache, 0, "new", NOW + 5000, NOW),
        |cache| (1..=2).for_each(|other| put(cache, other, "other", NOW + 5000, NOW)),
    ];
    for end in ends {
        let mut cache = cache_of(2);
        put(&mut cache, 0, "old", NOW + 5000, NOW);
        let hit = cache.get(&actor(0), NOW).unwrap();
        assert!(hit.life.lasts(NOW));
        end(&mut cache);
        assert!(!hit.life.lasts(NOW));
    }
}

#[test]
fn a_seed_changes_where_a_table_puts_a_name() {
    let hash = || Hashing::default().hash_one("a.demo.localhost");
    let before = hash();
    assert_eq!(hash(), before);
    tables::seed(1);
    assert_ne!(hash(), before);
}

#[test]
fn actors_at_one_address_get_different_pools() {
    let pool = |id: &str| {
        RouteTarget::new(
            &id.parse().unwrap(),
            location("same"),
            &parse_config(json!({})).unwrap(),
            0,
        )
        .filter_state[1]
            .clone()
    };
    assert!(pool("a/b") != pool("b/a") && pool("a/b") != pool("b") && pool("a/b") != pool("b-a"));
}

#[test]
fn a_hit_is_the_latest_route_within_its_promise_and_the_size_is_bounded() {
    let steps = prop::collection::vec((0..8u8, 0..300u64, prop::option::of(0..1000u64)), 0..60);
    for_all(steps, |steps| {
        let (mut cache, mut promised, mut now) = (cache_of(3), BTreeMap::new(), NOW);
        for (index, (number, pause, promise)) in steps.into_iter().enumerate() {
            now += pause;
            if let Some(promise) = promise {
                put(&mut cache, number, &index.to_string(), now + promise, now);
                promised.insert(number, (index.to_string(), now + promise));
            }
            match cache.get(&actor(number), now) {
                Some(hit) => {
                    assert!(hit.target.address == promised[&number].0 && now < promised[&number].1)
                }
                None => assert!(promise.is_none_or(|promise| promise == 0)),
            }
        }
        assert!((0..8).filter(|number| cache.get(&actor(*number), now).is_some()).count() <= 3);
    });
}
