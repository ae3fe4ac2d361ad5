//! This module has the times that Rouse's protocols depend on. The filter and the coordinator each
//! keep to their side of these, and the assertions at the end of the file hold the relations that
//! make that safe. `docs/architecture.md` describes the protocols. Times that only tune one module
//! stay in that module.

use std::time::Duration;

/// A time on some clock, or a span of it, in milliseconds.
pub type Millis = u64;

/// Converts a duration to whole milliseconds.
pub const fn millis(time: Duration) -> Millis {
    time.as_millis() as Millis
}

/// Converts milliseconds to a duration.
pub const fn ms(time: Millis) -> Duration {
    Duration::from_millis(time)
}

// These times govern the reports of use that Envoy's workers send to the coordinators.

/// A worker reports the actors that it uses this often.
pub const REPORT_PERIOD: Millis = 500;
/// A worker gives up on one report after this long. Later reports do not wait for it.
pub const REPORT_TIMEOUT: Millis = 2500;
/// A coordinator stores one report for an actor in this time, and lets it stand for the others.
pub const REPORT_COVERS: Millis = 250;
/// An actor whose last use is more recent than this counts as in use, since a report may be due.
pub const IN_USE: Millis = 1000;

// These times form the fence that keeps a suspend away from every route. `record.lua` repeats the
// first three.

/// An actor is quiet this long after the last sign of use, which leaves time for a few lost
/// reports.
pub const QUIET: Millis = 2500;
/// The request that asked for a route has this long to use it, even if the route may not be cached.
pub const SHORTEST_ROUTE_USE: Millis = 2000;
/// A route to an actor whose sleep Rouse manages is cached for no longer than this.
pub const LONGEST_ROUTE_LIFE: Millis = 30_000;
/// No actor's `idle` is shorter than this.
pub const SHORTEST_IDLE: Millis = 2000;
/// Requests share one write to an actor's record for this long, if its routes last as long again.
pub const TOUCH_SHARED_FOR: Millis = 1000;
/// A route with less time left than this would not reach its request in time.
pub const SHORTEST_USEFUL_ROUTE: Millis = 250;
/// A replica waits this long for the store, and then hands out routes that no record covers.
pub const STORE_TIMEOUT: Millis = 2000;
/// A touch that stops no suspend, such as a passive request's, is relied on for only this long.
pub const BRIEF_TOUCH: Millis = 50;

// These times govern the drain, which leads up to a suspend.

/// A drain reads the actor's record this often.
pub const DRAIN_POLL: Millis = 500;
/// A drain is given up if the store has not answered it for this long, since use may have gone
/// unheard.
pub const LONGEST_STORE_GAP: Millis = 1500;
/// No suspend follows a commit that took longer than this.
pub const SLOWEST_COMMIT: Millis = 1000;
/// The suspend call follows the commit by this much, so that passive requests on their way can
/// land. After a recall, the time counts from when the last one may have set out.
pub const COMMIT_TO_SUSPEND: Millis = 100;
/// A requested drain gives open requests this long to end, once it has begun to hold new ones.
pub const FORCED_DRAIN_TIMEOUT: Millis = 10_000;

// These times govern tunnels, which are WebSockets and TCP connections.

/// A worker asks how to treat an awake actor's tunnels this often.
pub const TUNNEL_REVIEW: Millis = 1000;
/// A worker notes the data in one direction of a tunnel once in this time, and lets that stand for
/// the rest.
pub const DATA_COVERS: Millis = 100;
/// An actor that a control frame has woken is asleep again within this time, unless it is used.
pub const LONGEST_BRIEF_WAKE: Millis = 5000;

// This time governs gateways that do their own routing.

/// For this long after a wake, a gateway's own routes are not trusted to lead to the actor. The time
/// may count from the start of the resume, so it is far above what any control plane needs.
pub const RECENT_WAKE: Millis = 120_000;

// These times govern the recall, in which a lone coordinator asks the workers to release an actor's
// routes.

/// A coordinator keeps a worker's call to `AwaitRecall` open for this long.
pub const RECALL_WAIT: Millis = 2000;
/// A silent worker that last reported an actor in use is waited for this long, unless it has gone.
pub const SILENT_WORKER_TIMEOUT: Millis = 30_000;
/// A worker remembers a release for this long, to discard replies that were still on their way.
pub const RELEASE_REMEMBERED_FOR: Millis = 60_000;

// These times govern how room is made for an actor under `max_awake`.

/// A start waits this long for an actor to fall idle, before one that is in use is drained for it.
/// It does not wait in a group with room for only one, where there is nothing to choose.
pub const WAIT_FOR_IDLE: Millis = 1000;
/// An actor that has just woken has a turn, during which it keeps its room. The turn lasts as long as
/// the start took, so that a group does not spend all its time swapping. It is never shorter than
/// this, so that the requests that woke the actor can reach it.
pub const SHORTEST_TURN: Millis = 300;
/// No turn is longer than this. It is always this long if a browser has been shown the waiting page,
/// because the browser has yet to load the real one.
pub const LONGEST_TURN: Millis = 1000;
/// Envoy's main thread is given this long to take note of a new address, before a login that binds
/// its connection goes there. It usually needs under a millisecond.
pub const ADDRESS_SETTLES_IN: Millis = 200;
/// A wake goes on for this long after a browser has been shown the waiting page.
pub const BROWSER_RETURNS_WITHIN: Millis = 5000;
/// A start may be ended for room once no request has asked for it for this long.
pub const START_ABANDONED_AFTER: Millis = 5000;

// These times govern the lease, which gives one replica the right to resume or suspend an actor.

/// A holder must stay absent for this long, with its lease unrenewed, before another may take over.
pub const ABSENCE_GRACE: Millis = 100;
/// The store remembers for this long that an actor's lease was given up.
pub const LEASE_END_REMEMBERED_FOR: Millis = 1000;
/// The lookup that began a flight stands for the holder's own for this long, unless the actor's lease
/// has been given up meanwhile.
pub const LOOKUP_TRUSTED_FOR: Millis = 250;
/// A holder whose connection has broken tries this often to show its presence again.
pub const PRESENCE_RETRY: Millis = 25;

// These times govern the gateways' ports for intercepted calls.

/// A gateway ends an intercepted HTTP connection after this long, between two of its requests. Its
/// caller then connects to wherever the Service leads by that time.
pub const LONGEST_INTERCEPTED_CONNECTION: Millis = 30_000;
/// A port that a Service has given up goes on leading to that Service for this long, since each node
/// learns of the change in its own time. Only then may another Service have it.
pub const PORT_REST: Millis = 300_000;

const _: () = {
    // A node may be minutes late, and its last connection still ends before the port is reused.
    assert!(4 * LONGEST_INTERCEPTED_CONNECTION < PORT_REST);
    // A stream outlives three lost reports, even if the last one that was stored stood for others.
    assert!(4 * REPORT_PERIOD + REPORT_COVERS < QUIET);
    // An actor with an open stream never looks unused between two reports.
    assert!(REPORT_PERIOD + REPORT_COVERS < IN_USE && IN_USE < SHORTEST_IDLE);
    // A shared touch still leaves each of its requests time to use the route.
    assert!(2 * TOUCH_SHARED_FOR <= SHORTEST_ROUTE_USE && SHORTEST_USEFUL_ROUTE < TOUCH_SHARED_FOR);
    // An outage that is long enough for unrecorded routes also ends every drain that it overlaps.
    assert!(DRAIN_POLL < LONGEST_STORE_GAP && LONGEST_STORE_GAP < STORE_TIMEOUT);
    assert!(SLOWEST_COMMIT + COMMIT_TO_SUSPEND < STORE_TIMEOUT);
    // A route that was handed out unrecorded before a drain began has ended by its commit.
    assert!(SHORTEST_ROUTE_USE < QUIET);
    // A passive request that got its route just before the commit lands before the suspend.
    assert!(2 * BRIEF_TOUCH <= COMMIT_TO_SUSPEND);
    // A worker hears that tunnels keep an actor awake again before the actor can have fallen idle.
    assert!(TUNNEL_REVIEW + 2 * REPORT_PERIOD < SHORTEST_IDLE + QUIET);
    // Data that was not noted itself is still followed by several reports before a commit.
    assert!(DATA_COVERS + 4 * REPORT_PERIOD + REPORT_COVERS < QUIET);
    // A brief wake ends in time even if its drain has to wait a second for the wake's lease.
    assert!(1000 + QUIET + DRAIN_POLL + COMMIT_TO_SUSPEND < LONGEST_BRIEF_WAKE);
    // A worker that is alive is heard from many times before it is given up.
    assert!(FORCED_DRAIN_TIMEOUT + QUIET < SILENT_WORKER_TIMEOUT);
    // No reply that was made before a release is still usable when the release is forgotten.
    assert!(LONGEST_ROUTE_LIFE + REPORT_TIMEOUT < RELEASE_REMEMBERED_FOR);
    // A login that has waited for a new address still goes there within the actor's turn.
    assert!(ADDRESS_SETTLES_IN + 100 <= SHORTEST_TURN && SHORTEST_TURN <= LONGEST_TURN);
    // A wait for a recall is ended by the coordinator, and not by the worker's timeout.
    assert!(RECALL_WAIT < REPORT_TIMEOUT);
    // A resume that has ended since a trusted lookup is still remembered.
    assert!(LOOKUP_TRUSTED_FOR < LEASE_END_REMEMBERED_FOR);
    // A live holder gets several tries at showing its presence before it is passed.
    assert!(3 * PRESENCE_RETRY < ABSENCE_GRACE);
};
