//! `awake` windows, with the real core on virtual time.

use std::sync::Arc;

use rouse_core::{Group, Outcome};
use rouse_proto::ActorId;
use rouse_simulation::{Client, Gateway, Limits, Story, World, ms};
use tokio::time::sleep;

const IDLE: u64 = 5000;

fn actor(number: usize) -> ActorId {
    format!("n{number}").parse().unwrap()
}

fn world(replicas: usize, longest_resume: u64) -> Arc<World> {
    let mut limits = Limits {
        story: if replicas == 1 { Story::Room } else { Story::SharedNeeds },
        replicas,
        is_lone: replicas == 1,
        longest_resume,
        route_ttl: 1500,
        idle: Some(IDLE),
        has_list: true,
        ..Limits::default()
    };
    limits.stopping.longest = 200;
    World::new(7, limits, None)
}

/// Opens the actor's window as if it had begun at `began`, or closes it.
fn set_window(world: &World, number: usize, began: Option<u64>) {
    world.windows.lock().insert(actor(number), began);
}

fn starts(world: &World, number: usize) -> usize {
    world.history().uptimes.iter().filter(|uptime| uptime.actor == actor(number)).count()
}

fn runs(gateway: &Gateway, number: usize) -> bool {
    gateway.deployment.platform.route(&actor(number)).is_some()
}

#[tokio::test(start_paused = true)]
async fn replicas_and_their_restarts_cause_one_resume_and_the_actor_sleeps_when_the_window_ends() {
    let world = world(3, 600);
    set_window(&world, 0, Some(1));
    let gateway = Gateway::start(world.clone());
    for _ in 0..3 {
        sleep(ms(30_000)).await;
        assert!(runs(&gateway, 0));
        gateway.deployment.living_replicas()[0].life.dead.cancel();
        gateway.deployment.start_replica();
    }
    sleep(ms(30_000)).await;
    assert_eq!((gateway.deployment.machine.resume_calls(), starts(&world, 0)), (1, 1));

    // The actor's last use was its wake, so no idle time is left.
    set_window(&world, 0, None);
    sleep(ms(4500)).await;
    assert!(!runs(&gateway, 0));
}

#[tokio::test(start_paused = true)]
async fn idle_time_counts_from_a_use_just_before_the_window_ends() {
    let world = world(2, 20);
    set_window(&world, 0, Some(1));
    let gateway = Gateway::start(world.clone());
    sleep(ms(60_000)).await;
    gateway.clone().request(Client::holding(actor(0), 5000)).await;
    set_window(&world, 0, None);
    sleep(ms(IDLE - 100)).await;
    assert!(runs(&gateway, 0));
    sleep(ms(4500)).await;
    assert!(!runs(&gateway, 0));
}

#[tokio::test(start_paused = true)]
async fn an_actor_that_keeps_exiting_is_started_again_with_a_backoff() {
    let world = world(1, 20);
    set_window(&world, 0, Some(0));
    let gateway = Gateway::start(world.clone());
    for _ in 0..1200 {
        sleep(ms(100)).await;
        gateway.deployment.machine.crash(&actor(0));
    }
    assert!((6..=12).contains(&starts(&world, 0)), "{}", starts(&world, 0));
    sleep(ms(45_000)).await;
    assert!(runs(&gateway, 0));
}

#[tokio::test(start_paused = true)]
async fn an_operators_sleep_lasts_on_every_replica_until_another_window_or_a_request() {
    let world = world(3, 20);
    set_window(&world, 0, Some(5000));
    let gateway = Gateway::start(world.clone());
    let put_to_sleep = async || {
        sleep(ms(20_000)).await;
        assert!(runs(&gateway, 0));
        let replica = gateway.deployment.pick_replica().unwrap();
        replica.coordinator.sleep(actor(0), false, String::new()).await.unwrap();
        gateway.deployment.start_replica();
        sleep(ms(60_000)).await;
        assert!(!runs(&gateway, 0));
    };
    put_to_sleep().await;

    // A clock that is stepped back into an earlier window opens no new one.
    set_window(&world, 0, Some(1000));
    sleep(ms(30_000)).await;
    assert!(!runs(&gateway, 0));

    set_window(&world, 0, Some(9000));
    put_to_sleep().await;
    gateway.clone().request(Client::holding(actor(0), 5000)).await;
    sleep(ms(10 * IDLE)).await;
    assert!(runs(&gateway, 0), "the request has put the window back in force");
    assert_eq!(starts(&world, 0), 3);
}

#[tokio::test(start_paused = true)]
async fn an_actor_in_its_window_is_not_put_to_sleep_for_room() {
    let world = world(1, 20);
    let group = Group { name: "all".into(), max_awake: 2 };
    world.history().layout.groups.extend((0..3).map(|number| (actor(number), group.clone())));
    set_window(&world, 0, Some(0));
    let gateway = Gateway::start(world.clone());
    sleep(ms(30_000)).await;
    for number in [1, 2, 1, 2] {
        let request = gateway.clone().request(Client::holding(actor(number), 30_000)).await;
        assert!(matches!(request.outcome, Some(Outcome::Route { .. })), "{request:?}");
    }
    assert!(runs(&gateway, 0) && starts(&world, 0) == 1);
}

#[tokio::test(start_paused = true)]
async fn a_thousand_windows_that_open_together_do_not_hold_up_requests() {
    const LONGEST_RESUME: u64 = 3000;
    let world = world(2, LONGEST_RESUME);
    let gateway = Gateway::start(world.clone());
    (0..1000).for_each(|number| set_window(&world, number, Some(1)));
    sleep(ms(1500)).await;
    let started = world.history().uptimes.len();
    assert!((100..500).contains(&started), "{started} were started at once");

    // One of these actors is far back among the windows, and the other has none.
    let requests = [999, 1000].map(|number| {
        tokio::spawn(gateway.clone().request(Client::holding(actor(number), 30_000)))
    });
    for request in requests {
        let request = request.await.unwrap();
        assert!(matches!(request.outcome, Some(Outcome::Route { .. })), "{request:?}");
        assert!(request.ended - request.hold.start() <= LONGEST_RESUME + 500, "{request:?}");
    }
    sleep(ms(30_000)).await;
    assert!((0..1000).all(|number| runs(&gateway, number)));
    assert_eq!(gateway.deployment.machine.resume_calls(), 1001);
}
