//! The rules for records are written twice, in Rust and in Lua. Both must do the same.

use std::{collections::BTreeSet, mem::discriminant, sync::Arc};

use rouse_core::{
    RouteUse,
    lease::{LeaseClaim, LeaseStore, Notice, Purpose},
    record::{
        Change, DrainKind, Observation, Record, RecordStore, StoreContext, Token, apply, dismissal,
    },
};
use rouse_proto::ActorId;
use rouse_tests::{
    valkey::Valkey,
    wait::{PATIENCE, until},
};
use rouse_valkey::{ValkeySettings, ValkeyStore};

/// The test ends long before a store is this old.
const LONGEST_STOP: u64 = 3_000_000;

fn any_change(rng: &mut fastrand::Rng, record: Option<&Record>) -> Change {
    let token = Token(
        [record.map_or(0, |record| record.token.0), (1 << 60) + rng.u64(..3)][rng.usize(..2)],
    );
    let idle = [None, Some(0.into()), Some(9000.into())][rng.usize(..3)];
    let longest_stop = [0, LONGEST_STOP][rng.usize(..2)];
    let seen = Observation { promise: [0, 700, 60_000][rng.usize(..3)], idle, longest_stop };
    let owner = ["holder", "holder", "other"][rng.usize(..3)].to_owned();
    let usage = [RouteUse::Passive, RouteUse::Ordinary, RouteUse::Control][rng.usize(..3)];
    let kind = [DrainKind::Idle, DrainKind::Requested, DrainKind::Abrupt][rng.usize(..3)];
    let used_at = record.map_or(0, |record| record.used_at - rng.u64(..2));
    match rng.u8(..17) {
        0 => Change::Read,
        1 | 2 => Change::Touch { usage, seen, default_idle: [0, 20_000][rng.usize(..2)].into() },
        3 => Change::Report,
        4 => Change::Seen { seen },
        5 => Change::Resume { token, is_brief: rng.bool() },
        6 => Change::Resumed { token },
        7 => Change::WakeFailed { token },
        8 | 9 => Change::Drain { owner, kind, used_at },
        10 | 11 => Change::Commit { owner, token, is_released: rng.u8(..4) == 0 },
        12 => Change::PutOff {
            token,
            time: 5,
            is_running: rng.bool(),
            failures: 2,
            problem: "é\"/\n".into(),
        },
        13 => Change::StillStopping { owner, token },
        14 => Change::Tunnels { websocket: rng.bool(), tcp: rng.bool() },
        15 => Change::Dismiss { window: [0, 1_798_000_000_123][rng.usize(..2)] },
        _ => Change::Forget { token },
    }
}

fn age(record: &mut Record, time: u64) {
    let Record { used_at, routes_until, unconfirmed_until, drain, brief_since, .. } = record;
    let since = drain.as_mut().map(|drain| &mut drain.since);
    for at in
        [used_at, routes_until].into_iter().chain(since).chain(unconfirmed_until).chain(brief_since)
    {
        *at = at.saturating_sub(time);
    }
}

#[tokio::test]
async fn valkey_and_memory_agree_on_any_series_of_changes() {
    let (valkey, rng) = (Valkey::start(&[]).await, &mut fastrand::Rng::with_seed(1));
    let started = std::time::Instant::now();
    let store =
        Arc::new(ValkeyStore::connect(ValkeySettings::parse(&[valkey.url()], false).unwrap()));
    until("it is connected", async || store.health().is_ok()).await;
    let actor: ActorId = "demo/a".parse().unwrap();
    let (owner, node, ttl) = ("holder".into(), "node".into(), 10 * PATIENCE);
    let claim = LeaseClaim { actor: actor.clone(), owner, node, ttl, purpose: Purpose::Sleep };
    let (mut expected, mut is_held, mut applied) = (None::<Record>, false, BTreeSet::new());
    let mut dismissed = None;
    for step in 0..4000 {
        if rng.u8(..if is_held { 30 } else { 3 }) == 0 {
            is_held = !is_held;
            let changed = if is_held {
                store.acquire(&claim, None)
            } else {
                store.release(&claim, Notice::Released)
            };
            assert!(changed.await.unwrap());
        }
        if let Some(record) = expected.as_mut().filter(|_| rng.u8(..3) == 0) {
            age(record, [3000, 4_000_000][rng.usize(..2)]);
            let stored = serde_json::to_string(record).unwrap();
            valkey.ask::<()>(&["SET", "rouse:v1:{demo/a}:awake", &stored]).await;
        }
        let change = any_change(rng, expected.as_ref());
        let reading = store.change(&actor, &change).await.unwrap();
        // Only the store knows its age to the millisecond, and a record that it makes shows that.
        let until = reading
            .record
            .as_ref()
            .and_then(|record| record.unconfirmed_until)
            .filter(|_| expected.is_none());
        let intact_for = until.map_or(0, |until| reading.now + LONGEST_STOP - until);
        assert!(u128::from(intact_for) <= started.elapsed().as_millis() + 1);
        let context =
            StoreContext { now: reading.now, owner: is_held.then_some("holder"), intact_for };
        let has_applied = apply(&mut expected, &change, context);
        if has_applied {
            dismissed = dismissal(dismissed, &change, expected.as_ref());
        }
        let got = (reading.applied, &reading.record, reading.dismissed, reading.is_leased);
        assert_eq!(got, (has_applied, &expected, dismissed, is_held), "step {step}: {change:?}");
        applied.extend(has_applied.then(|| format!("{:?}", discriminant(&change))));
    }
    assert_eq!(applied.len(), 14, "every kind of change applied at least once");
}
