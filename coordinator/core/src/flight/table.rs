//! The table of one replica's flights, in which requests and dependents find or start the flight
//! that they wait on.
//!
//! There is at most one flight for each address of an actor. The flights of one actor share its
//! lease in the same way as the flights of two replicas do.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use rouse_proto::{Endpoint, Reason};

use super::handle::{Flight, FlightDemand, FlightResult, FlightStatus, FlightWaiter, WaiterKind};
use crate::gate::{Quota, Share};

/// The open flights of one replica, with a limit on their number. The table is always locked before
/// a flight, so nobody joins a flight that is closing.
pub struct Flights(Mutex<FlightTable>);

struct FlightTable {
    open: HashMap<Endpoint, Arc<Flight>>,
    quota: Quota,
}

impl FlightTable {
    fn close(&mut self, flight: &Arc<Flight>) {
        if self.open.get(&flight.endpoint()).is_some_and(|open| Arc::ptr_eq(open, flight)) {
            self.open.remove(&flight.endpoint());
            self.quota.give_back(flight.share);
        }
    }
}

impl Flights {
    /// Returns an empty table that allows `limit` flights.
    pub fn new(limit: usize) -> Self {
        Self(Mutex::new(FlightTable { open: HashMap::new(), quota: Quota::new(limit) }))
    }

    /// Returns whether the endpoint has an open flight.
    pub fn contains(&self, endpoint: &Endpoint) -> bool {
        self.0.lock().open.contains_key(endpoint)
    }

    /// Returns the endpoint's open flight, if it has one.
    pub(super) fn get(&self, endpoint: &Endpoint) -> Option<Arc<Flight>> {
        self.0.lock().open.get(endpoint).cloned()
    }

    /// Returns what the endpoint's flight is waiting on, or `None` if there is no flight.
    pub fn obstacle(&self, endpoint: &Endpoint) -> Option<Reason> {
        self.0.lock().open.get(endpoint).map(|flight| flight.reason())
    }

    /// Returns a snapshot of every open flight.
    pub fn statuses(&self) -> Vec<FlightStatus> {
        let flights: Vec<_> = self.0.lock().open.values().cloned().collect();
        flights.iter().map(|flight| flight.status()).collect()
    }

    /// Returns how many times more slowly a flight should poll, so that all flights together poll
    /// no more often than `at_full_pace` flights would. A share with few flights is slowed less.
    pub(super) fn slowdown(&self, share: Share, at_full_pace: usize) -> f64 {
        (self.0.lock().quota.crowding(share) as f64 / at_full_pace as f64).max(1.0)
    }

    /// Joins the endpoint's flight, if there is one, for a request that has not looked the actor up
    /// itself. The flight is prompted to look soon.
    pub fn join_existing(&self, endpoint: &Endpoint, kind: WaiterKind) -> Option<FlightWaiter> {
        let table = self.0.lock();
        let flight = table.open.get(endpoint)?;
        flight.prompt();
        Some(flight.add_waiter(kind))
    }

    /// Joins the endpoint's flight. If there is none, a new one is opened and given to `launch`.
    /// Returns `None` if the limit allows no new flight.
    pub fn join(
        &self,
        endpoint: &Endpoint,
        share: Share,
        kind: WaiterKind,
        launch: impl FnOnce(Arc<Flight>),
    ) -> Option<FlightWaiter> {
        self.enter(endpoint, share, Quota::take, launch, |flight| flight.add_waiter(kind))
    }

    /// Joins on behalf of a dependent's flight. No limit applies, since that flight was let in
    /// already.
    pub(super) fn join_as_dependent(
        &self,
        endpoint: &Endpoint,
        share: Share,
        kind: WaiterKind,
        launch: impl FnOnce(Arc<Flight>),
    ) -> FlightWaiter {
        let join = |flight: &Arc<Flight>| flight.add_waiter(kind);
        self.enter(endpoint, share, Quota::take_regardless, launch, join).expect("no limit applies")
    }

    /// Asks for one attempt without waiting for it, and opens a flight as [`Self::join`] does.
    /// Returns `false` if the limit allows no new flight.
    pub fn nudge(
        &self,
        endpoint: &Endpoint,
        share: Share,
        launch: impl FnOnce(Arc<Flight>),
    ) -> bool {
        self.enter(endpoint, share, Quota::take, launch, |flight| flight.nudge()).is_some()
    }

    fn enter<T>(
        &self,
        endpoint: &Endpoint,
        share: Share,
        take_quota: fn(&mut Quota, Share) -> bool,
        launch: impl FnOnce(Arc<Flight>),
        take_part: impl FnOnce(&Arc<Flight>) -> T,
    ) -> Option<T> {
        let mut table = self.0.lock();
        if let Some(flight) = table.open.get(endpoint) {
            return Some(take_part(flight));
        }
        if !take_quota(&mut table.quota, share) {
            return None;
        }
        let flight = Flight::new(endpoint.clone(), share);
        let part = take_part(&flight);
        table.open.insert(endpoint.clone(), flight.clone());
        drop(table);
        launch(flight);
        Some(part)
    }

    /// Returns the demand for the flight, and closes the flight if there is none.
    pub(super) fn close_if_idle(&self, flight: &Arc<Flight>, draining: bool) -> FlightDemand {
        let mut table = self.0.lock();
        let demand = flight.demand(draining);
        if matches!(demand, FlightDemand::None) {
            table.close(flight);
        }
        demand
    }

    /// Closes the flight, unless it is closed already, and sends the result to its waiters.
    pub(super) fn finish(&self, flight: &Arc<Flight>, result: FlightResult) {
        self.0.lock().close(flight);
        flight.announce(result);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{gate::Spaces, testing::actor};

    #[test]
    fn polling_slows_with_a_spaces_own_flights_and_the_total_stays_level() {
        let (flights, spaces) = (Flights::new(100_000), Spaces::default());
        let [crowded, quiet] = [("crowded", 5000), ("quiet", 10)].map(|(space, count)| {
            let name = |number| actor(&format!("{space}/n{number}"));
            spaces.confirm(&name(0));
            let share = spaces.share(&name(0));
            assert!((0..count).all(|number| flights.nudge(&name(number).into(), share, drop)));
            share
        });
        assert_eq!([crowded, quiet].map(|share| flights.slowdown(share, 1000)), [5.01, 1.0]);
    }

    #[test]
    fn a_flight_is_closed_only_when_it_has_no_waiter_and_no_call() {
        let (flights, actor, mut launched) = (Flights::new(1), Endpoint::from(actor("a")), None);
        let share = Spaces::default().share(&actor.actor);
        let waiter =
            flights.join(&actor, share, WaiterKind::Request, |flight| launched = Some(flight));
        let flight = launched.unwrap();
        let is_wanted =
            |draining| matches!(flights.close_if_idle(&flight, draining), FlightDemand::Wanted);
        assert!(is_wanted(false));

        let calling = flight.begin_call();
        drop(waiter);
        assert!(is_wanted(false) && is_wanted(true));
        drop(calling);
        assert!(!is_wanted(false) && flights.join_existing(&actor, WaiterKind::Request).is_none());
        assert!(flights.nudge(&actor, share, drop), "its part of the limit is free again");
    }
}
