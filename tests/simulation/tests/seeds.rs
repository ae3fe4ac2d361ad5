//! The core on virtual time.

use rouse_core::Outcome;
use rouse_proto::{ActorId, Reason};
use rouse_simulation::{
    Client, Gateway, Interruption, Limits, Loss, Sabotage, Stopping, StoryKind, World, check, ms,
    run,
};
use tokio::time::sleep;

const SEEDS: u64 = 400;
/// Seeds whose stories are too rare for the first few hundred to have one.
const RARE_SEEDS: [u64; 6] = [
    // A suspend call returns just as the lease's holder writes its commit again.
    11535, // A resume of a half-stopped actor hangs, and its lease is evicted.
    35331,
    // Two short cuts from the store would each swallow one try of the same touch.
    73761,
    // One replica's queue at the backend makes another take the backend for slower than it is.
    43040, 73120, 79760,
];

#[test]
fn the_invariants_hold() {
    for seed in (0..SEEDS).chain(RARE_SEEDS) {
        if let Err(violation) = check(&run(seed, None)) {
            panic!("{violation}\nSee it with: make simulate ARGS='--seed {seed}'");
        }
    }
}

#[test]
fn a_seed_repeats_exactly() {
    for seed in 0..20 {
        assert_eq!(run(seed, None), run(seed, None));
    }
}

#[test]
fn known_mistakes_are_caught() {
    for (sabotage, invariant) in [
        (Sabotage::SharedDeadline, 1),
        (Sabotage::UncheckedRelease, 2),
        (Sabotage::ForgottenHolder, 2),
        (Sabotage::BlindReclaim, 5),
        (Sabotage::LapsedRoute, 6),
        (Sabotage::UngatedRetries, 9),
        (Sabotage::NoFence, 11),
        (Sabotage::UncheckedCommit, 11),
        (Sabotage::RouteToHalfStopped, 12),
        (Sabotage::NoProbes, 12),
        (Sabotage::MissingIsIdle, 13),
        (Sabotage::SilenceIsIdle, 11),
        (Sabotage::UncountedActors, 18),
        (Sabotage::UnseenDependents, 19),
        (Sabotage::UnseenSharedDependents, 19),
        (Sabotage::StartsAreNeverEnded, 20),
        (Sabotage::UseReleasedRoute, 11),
        (Sabotage::UnseenPings, 21),
        (Sabotage::LastingPingRoutes, 21),
    ] {
        let seeds = (0..10 * SEEDS).filter(|seed| StoryKind::of(*seed) == sabotage.story_kind());
        let mut caught = seeds.filter_map(|seed| check(&run(seed, Some(sabotage))).err());
        assert!(caught.any(|violation| violation.invariant == invariant), "{sabotage:?}");
    }
}

#[test]
fn every_request_is_served_whole_at_whichever_step_of_a_stop_the_store_is_lost() {
    let losses = [Loss::Valkey, Loss::Everything, Loss::LoneCoordinator];
    for (seed, loss) in (0..).zip(losses) {
        for (is_still_found, refuses_resumes) in [(true, false), (true, true), (false, false)] {
            let stopping = Stopping {
                longest: 3000,
                is_still_found,
                refuses_resumes,
                needs_its_caller: false,
            };
            let story = Interruption { seed, loss, stopping, sabotage: None };
            for moment in story.moments() {
                let history = story.at(moment);
                let is_served = history.requests.iter().all(|request| request.served_by.is_some());
                assert!(is_served, "{story:?} at {moment} ms: {:?}", history.requests);
                check(&history)
                    .unwrap_or_else(|violation| panic!("{story:?} at {moment} ms: {violation}"));
            }
        }
    }
}

#[test]
fn those_stories_catch_a_coordinator_that_trusts_a_new_store() {
    let stopping = Stopping { longest: 3000, is_still_found: true, ..Stopping::default() };
    for loss in [Loss::Valkey, Loss::Everything, Loss::LoneCoordinator] {
        let story =
            Interruption { seed: 0, loss, stopping, sabotage: Some(Sabotage::TrustingAdoption) };
        assert!(
            story.moments().into_iter().any(|moment| check(&story.at(moment)).is_err()),
            "{loss:?}"
        );
    }
}

fn actor() -> ActorId {
    "demo/a".parse().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_request_at_second_14_of_another_ones_15_outlasts_a_20_second_lock() {
    for seed in 0..10 {
        let gateway = Gateway::start(World::new(seed, Limits::default(), None));
        gateway.deployment.platform.lock_for(&actor(), 20_000);
        let first = tokio::spawn(gateway.clone().request(Client::holding(actor(), 15_000)));
        sleep(ms(14_000)).await;
        let late = gateway.clone().request(Client::holding(actor(), 15_000)).await;

        let first = first.await.unwrap();
        assert_eq!(
            first.outcome,
            Some(Outcome::Refused { reason: Reason::ActorLocked, waited: true })
        );
        assert!((14_900..=15_000).contains(&first.ended), "{first:?}");
        assert!(matches!(late.outcome, Some(Outcome::Route { .. })), "{late:?}");
        assert!((20_000..20_500).contains(&late.ended), "{late:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_each_second_is_served_within_half_a_second_of_a_30_second_lock() {
    for seed in 0..10 {
        let gateway = Gateway::start(World::new(seed, Limits::default(), None));
        gateway.deployment.platform.lock_for(&actor(), 30_000);
        let mut requests = Vec::new();
        for _ in 0..30 {
            requests.push(tokio::spawn(gateway.clone().request(Client::holding(actor(), 40_000))));
            sleep(ms(1000)).await;
        }
        for request in requests {
            let request = request.await.unwrap();
            assert!(matches!(request.outcome, Some(Outcome::Route { .. })), "{request:?}");
            assert!((30_000..30_500).contains(&request.ended), "{request:?}");
        }
    }
}
