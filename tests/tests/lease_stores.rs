//! One suite for every lease store.

use std::{collections::BTreeSet, time::Duration};

use rouse_core::lease::{
    Acquisition, Channel, Cursor, Lease, LeaseClaim, LeaseStore, Notice, Subscription,
    memory::MemoryStore,
};
use rouse_proto::{ActorId, Reason, timing::LEASE_END_REMEMBERED_FOR};
use rouse_tests::{
    process::tool,
    valkey::{Valkey, lease_key, start_cluster},
    wait::{PATIENCE, ms, until, until_some},
};
use rouse_valkey::{ValkeySettings, ValkeyStore};
use tokio::time::{sleep, timeout};

const LONG: Duration = ms(10_000);

fn actor() -> ActorId {
    "demo/a".parse().unwrap()
}

fn claim(owner: &str, ttl: Duration) -> LeaseClaim {
    LeaseClaim {
        actor: actor(),
        owner: owner.into(),
        node: "same-node".into(),
        ttl,
        purpose: rouse_core::lease::Purpose::Wake,
    }
}

async fn hold(store: &dyn LeaseStore, claim: &LeaseClaim) -> Subscription {
    let presence = store.subscribe(&claim.actor, Channel::Presence(claim.owner.clone())).await;
    assert!(store.acquire(claim, None).await.unwrap());
    presence.unwrap()
}

async fn next(notices: &mut Subscription) -> Notice {
    timeout(PATIENCE, notices.next()).await.unwrap().unwrap()
}

async fn until_absent(store: &dyn LeaseStore) -> Lease {
    let absent = async || store.read(&actor()).await.unwrap().filter(|lease| lease.holder_absent);
    until_some("the holder is absent", absent).await
}

async fn connect(valkey: &Valkey, cluster: bool) -> ValkeyStore {
    let store = ValkeyStore::connect(ValkeySettings::parse(&[valkey.url()], cluster).unwrap());
    until("it is connected", async || store.health().is_ok()).await;
    store
}

macro_rules! on_every_store {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use super::*;

            #[tokio::test]
            async fn memory() {
                super::$name(&MemoryStore::default()).await;
            }

            #[tokio::test]
            async fn valkey() {
                let valkey = Valkey::start(&[]).await;
                super::$name(&connect(&valkey, false).await).await;
            }

            #[tokio::test]
            async fn oldest_redis() {
                let redis = Valkey::start_as(tool("redis-7"), &[]).await;
                super::$name(&connect(&redis, false).await).await;
            }

            #[tokio::test]
            async fn valkey_cluster() {
                let nodes = start_cluster(0).await;
                super::$name(&connect(&nodes[0], true).await).await;
            }
        }
    )*};
}

on_every_store!(
    only_the_owner_changes_a_lease,
    a_lease_lasts_while_it_is_renewed,
    tokens_only_grow,
    a_token_comes_with_a_lease_only_if_nobody_has_just_held_it,
    followers_hear_obstacles_and_the_outcome,
    only_an_absent_holder_with_an_unchanged_lease_is_passed,
    a_scan_finds_every_lease,
);

async fn only_the_owner_changes_a_lease(store: &dyn LeaseStore) {
    let (owner, other) = (claim("owner", LONG), claim("other", LONG));
    let _presence = hold(store, &owner).await;
    assert!(store.acquire(&owner, None).await.unwrap(), "a repeated acquire is harmless");
    let before = store.read(&actor()).await.unwrap().unwrap();

    assert!(!store.acquire(&other, None).await.unwrap());
    assert!(!store.renew(&other, Reason::ActorLocked).await.unwrap());
    assert_eq!(store.begin_attempt(&other, 0).await.unwrap(), None);
    assert!(!store.release(&other, Notice::Done).await.unwrap());
    assert_eq!(store.read(&actor()).await.unwrap().unwrap().version, before.version);

    assert!(store.release(&owner, Notice::Done).await.unwrap());
    assert!(!store.renew(&owner, Reason::ActorLocked).await.unwrap());
    assert!(store.acquire(&other, None).await.unwrap());
}

async fn a_lease_lasts_while_it_is_renewed(store: &dyn LeaseStore) {
    let owner = claim("owner", ms(800));
    let _presence = hold(store, &owner).await;
    for _ in 0..10 {
        sleep(ms(100)).await;
        assert!(store.renew(&owner, Reason::ResumeInProgress).await.unwrap());
    }
    assert!(store.read(&actor()).await.unwrap().unwrap().age > owner.ttl);
    until("it expires", async || store.read(&actor()).await.unwrap().is_none()).await;
    assert_eq!(store.begin_attempt(&owner, 0).await.unwrap(), None);
}

async fn a_token_comes_with_a_lease_only_if_nobody_has_just_held_it(store: &dyn LeaseStore) {
    let (first, second, floor) = (claim("first", LONG), claim("second", LONG), 1 << 52);
    let remembered_for = ms(LEASE_END_REMEMBERED_FOR);
    sleep(remembered_for).await;
    let acquisition = store.acquire_and_begin(&first, floor).await.unwrap();
    assert_eq!(acquisition, Acquisition::GrantedWithToken(floor + 1));
    let lease = store.read(&actor()).await.unwrap().unwrap();
    assert_eq!((lease.token, lease.attempts), (floor + 1, 1));
    assert_eq!(store.acquire_and_begin(&second, 0).await.unwrap(), Acquisition::Refused);

    let releasing = tokio::time::Instant::now();
    assert!(store.release(&first, Notice::Done).await.unwrap());
    let acquisition = store.acquire_and_begin(&second, 0).await.unwrap();
    assert!(acquisition == Acquisition::Granted || releasing.elapsed() >= remembered_for);
    assert!(store.release(&second, Notice::Done).await.unwrap());
    sleep(remembered_for + ms(10)).await;
    let acquisition = store.acquire_and_begin(&first, 0).await.unwrap();
    assert!(matches!(acquisition, Acquisition::GrantedWithToken(_)), "{acquisition:?}");
}

async fn tokens_only_grow(store: &dyn LeaseStore) {
    let mut tokens = Vec::new();
    for owner in ["first", "second", "third"].map(|owner| claim(owner, LONG)) {
        let _presence = hold(store, &owner).await;
        for _ in 0..20 {
            tokens.push(store.begin_attempt(&owner, 0).await.unwrap().unwrap());
        }
        store.release(&owner, Notice::Released).await.unwrap();
    }
    // A floor from a clock that is an hour ahead, and then a takeover that knows nothing of it.
    let (ahead, heir) = (claim("ahead", LONG), claim("heir", LONG));
    let (floor, presence) = (tokens[0] + 3_600_000_001, hold(store, &ahead).await);
    assert_eq!(store.begin_attempt(&ahead, floor).await.unwrap(), Some(floor + 1));
    drop(presence);
    assert!(store.acquire(&heir, Some(&until_absent(store).await.version)).await.unwrap());
    tokens.extend([floor + 1, store.begin_attempt(&heir, 0).await.unwrap().unwrap()]);
    assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
}

async fn followers_hear_obstacles_and_the_outcome(store: &dyn LeaseStore) {
    let owner = claim("owner", LONG);
    let _presence = hold(store, &owner).await;
    let left_early = store.subscribe(&actor(), Channel::Notices).await.unwrap();
    let mut notices = store.subscribe(&actor(), Channel::Notices).await.unwrap();
    drop(left_early);

    store.begin_attempt(&owner, 0).await.unwrap();
    for _ in 0..2 {
        store.renew(&owner, Reason::NoCapacity).await.unwrap();
    }
    let lease = store.read(&actor()).await.unwrap().unwrap();
    assert_eq!(
        (&*lease.node, lease.attempts, lease.obstacle),
        ("same-node", 1, Reason::NoCapacity)
    );
    store.release(&owner, Notice::Done).await.unwrap();
    assert_eq!(next(&mut notices).await, Notice::Reason(Reason::NoCapacity));
    assert_eq!(next(&mut notices).await, Notice::Done);
}

async fn only_an_absent_holder_with_an_unchanged_lease_is_passed(store: &dyn LeaseStore) {
    let (owner, other) = (claim("owner", LONG), claim("other", LONG));
    let assert_kept = async |version| {
        assert!(!store.reclaim(&actor(), &version).await.unwrap());
        assert!(!store.acquire(&other, Some(&version)).await.unwrap());
    };
    let presence = hold(store, &owner).await;
    assert_kept(store.read(&actor()).await.unwrap().unwrap().version).await;

    // It comes back between the two looks.
    drop(presence);
    let first_look = until_absent(store).await.version;
    let presence = store.subscribe(&actor(), Channel::Presence(owner.owner.clone())).await.unwrap();
    assert_kept(first_look.clone()).await;
    // It renews between the two looks.
    store.renew(&owner, Reason::ResumeInProgress).await.unwrap();
    drop(presence);
    let last_look = until_absent(store).await.version;
    assert_kept(first_look).await;

    let mut notices = store.subscribe(&actor(), Channel::Notices).await.unwrap();
    assert!(store.reclaim(&actor(), &last_look).await.unwrap());
    assert_eq!(next(&mut notices).await, Notice::Released);
    assert_eq!(store.read(&actor()).await.unwrap(), None);
}

async fn a_scan_finds_every_lease(store: &dyn LeaseStore) {
    let actors: BTreeSet<ActorId> = (0..1200).map(|n| format!("a{n}").parse().unwrap()).collect();
    for actor in &actors {
        store
            .acquire(&LeaseClaim { actor: actor.clone(), ..claim("owner", ms(60_000)) }, None)
            .await
            .unwrap();
    }
    let (mut found, mut next) = (BTreeSet::new(), Some(Cursor::default()));
    while let Some(cursor) = next {
        let batch;
        (batch, next) = store.scan(cursor).await.unwrap();
        assert!(batch.len() < actors.len());
        found.extend(batch);
    }
    assert_eq!(found, actors);
}

/// Later releases must go on reading this.
#[tokio::test]
async fn the_stored_format_is_read_and_fields_from_a_later_release_are_kept() {
    let (valkey, key) = (Valkey::start(&[]).await, lease_key("demo/a"));
    let stored = r#"{"owner":"owner","node":"n1","token":"1798000000000123","since_ms":1,"attempts":3,
        "obstacle":"actor_locked","version":9,"server":"","later":"kept"}"#;
    valkey.ask::<()>(&["SET", &key, stored, "PX", "10000"]).await;
    let store = connect(&valkey, false).await;
    let lease = store.read(&actor()).await.unwrap().unwrap();
    assert_eq!((&*lease.node, lease.token, lease.attempts), ("n1", 1_798_000_000_000_123, 3));
    assert_eq!((lease.obstacle, lease.holder_absent), (Reason::ActorLocked, false));

    assert!(store.renew(&claim("owner", ms(5000)), Reason::ActorLocked).await.unwrap());
    assert_eq!(valkey.lease("demo/a").await.unwrap()["later"], "kept");
    assert_eq!(valkey.ask::<Vec<String>>(&["KEYS", "*"]).await, [key.as_str()]);
    assert!((1..=5000).contains(&valkey.ask::<i64>(&["PTTL", &key]).await));
}

#[tokio::test]
async fn absence_does_not_count_on_a_server_that_never_saw_the_holder() {
    let primary = Valkey::start(&[]).await;
    let (promoted, store) = (primary.start_replica().await, connect(&primary, false).await);
    let _presence = hold(&store, &claim("owner", LONG)).await;
    until("the lease is copied", async || promoted.lease("demo/a").await.is_some()).await;
    promoted.ask::<()>(&["REPLICAOF", "NO", "ONE"]).await;

    let store = connect(&promoted, false).await;
    let lease = store.read(&actor()).await.unwrap().unwrap();
    assert!(!lease.holder_absent && !store.reclaim(&actor(), &lease.version).await.unwrap());
}

#[tokio::test]
async fn a_lease_follows_its_slot_to_another_node() {
    let nodes = start_cluster(0).await;
    let (store, owner, key) =
        (connect(&nodes[0], true).await, claim("owner", LONG), lease_key("demo/a"));
    let mut presence = hold(&store, &owner).await;
    let slot = nodes[0].ask::<u32>(&["CLUSTER", "KEYSLOT", &key]).await.to_string();
    let mut by_ownership = Vec::new();
    for node in &nodes {
        let keys: u32 = node.ask(&["CLUSTER", "COUNTKEYSINSLOT", &slot]).await;
        by_ownership.push((keys, node.ask::<String>(&["CLUSTER", "MYID"]).await, node));
    }
    by_ownership.sort_by_key(|(keys, ..)| *keys);
    let [(_, to_id, to), _, (_, from_id, from)] = &by_ownership[..] else { panic!("three nodes") };

    to.ask::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", from_id]).await;
    from.ask::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", to_id]).await;
    from.ask::<()>(&["MIGRATE", "127.0.0.1", &to.port.number().to_string(), &key, "0", "5000"])
        .await;
    assert!(store.renew(&owner, Reason::ResumeInProgress).await.unwrap());
    for node in [to, from] {
        node.ask::<()>(&["CLUSTER", "SETSLOT", &slot, "NODE", to_id]).await;
    }
    assert_eq!(timeout(PATIENCE, presence.next()).await, Ok(None));
    assert!(!store.read(&actor()).await.unwrap().unwrap().holder_absent);
    assert!(store.release(&owner, Notice::Done).await.unwrap());
}

#[tokio::test]
async fn the_connection_to_a_node_that_is_getting_its_first_slot_is_kept() {
    let (nodes, new) = (start_cluster(0).await, Valkey::start(&["--cluster-enabled", "yes"]).await);
    let mut add = tool("valkey-cli");
    add.args(["--cluster", "add-node", &new.port.to_string(), &nodes[0].port.to_string()]);
    assert!(rouse_tests::process::run(add).await.succeeded);
    new.until_says(&["CLUSTER", "INFO"], "cluster_state:ok").await;
    let slot = new.ask::<u32>(&["CLUSTER", "KEYSLOT", &lease_key("demo/a")]).await;
    let from = &nodes[slot as usize * 3 / 16_384];
    let id = async |node: &Valkey| node.ask::<String>(&["CLUSTER", "MYID"]).await;
    from.until_says(&["CLUSTER", "NODES"], &id(&new).await).await;
    new.ask::<()>(&["CLUSTER", "SETSLOT", &slot.to_string(), "IMPORTING", &id(from).await]).await;
    from.ask::<()>(&["CLUSTER", "SETSLOT", &slot.to_string(), "MIGRATING", &id(&new).await]).await;

    let (store, owner) = (connect(&nodes[0], true).await, claim("owner", LONG));
    let _presence = hold(&store, &owner).await;
    new.ask::<()>(&["CONFIG", "RESETSTAT"]).await;
    // Each is redirected, and so has the slot map read again.
    for _ in 0..30 {
        assert!(store.renew(&owner, Reason::ResumeInProgress).await.unwrap());
        sleep(ms(50)).await;
    }
    let stats: String = new.ask(&["INFO", "stats"]).await;
    assert!(stats.contains("total_connections_received:1\r"), "only this query's: {stats}");
}
