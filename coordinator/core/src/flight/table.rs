//! The flights of one replica, at most one for each address of an actor. Those of one actor
//! share its lease as the flights of two replicas do.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use rouse_proto::{Endpoint, Reason};

use super::record::{Demand, Flight, FlightStatus, Passenger, Verdict};
use crate::gate::{Quota, Share};

/// The table is always locked before a flight, so nobody joins one that is closing.
pub struct Flights(Mutex<Table>);

struct Table {
    open: HashMap<Endpoint, Arc<Flight>>,
    quota: Quota,
}

impl Table {
    fn close(&mut self, flight: &Arc<Flight>) {
        if self.open.get(&flight.endpoint()).is_some_and(|open| Arc::ptr_eq(open, flight)) {
            self.open.remove(&flight.endpoint());
            self.quota.give_back(flight.share);
        }
    }
}

impl Flights {
    pub fn new(limit: usize) -> Self {
        Self(Mutex::new(Table { open: HashMap::new(), quota: Quota::new(limit) }))
    }

    pub fn contains(&self, endpoint: &Endpoint) -> bool {
        self.0.lock().open.contains_key(endpoint)
    }

    pub fn obstacle(&self, endpoint: &Endpoint) -> Option<Reason> {
        self.0.lock().open.get(endpoint).map(|flight| flight.reason())
    }

    pub fn statuses(&self) -> Vec<FlightStatus> {
        let flights: Vec<_> = self.0.lock().open.values().cloned().collect();
        flights.iter().map(|flight| flight.status()).collect()
    }

    /// How many times more slowly a flight should poll, so that all together poll no more than
    /// `at_full_pace` would. It goes by the flights of its own share.
    pub(super) fn slowdown(&self, share: Share, at_full_pace: usize) -> f64 {
        (self.0.lock().quota.crowding(share) as f64 / at_full_pace as f64).max(1.0)
    }

    /// For a request that has not looked at the actor itself.
    pub fn join_existing(&self, endpoint: &Endpoint) -> Option<Passenger> {
        let table = self.0.lock();
        let flight = table.open.get(endpoint)?;
        flight.prompt();
        Some(flight.board())
    }

    /// `None` at the limit. A new flight is given to `launch`.
    pub fn join(
        &self,
        endpoint: &Endpoint,
        share: Share,
        launch: impl FnOnce(Arc<Flight>),
    ) -> Option<Passenger> {
        self.enter(endpoint, share, launch, Flight::board)
    }

    /// Asks for one attempt without waiting for it. `false` at the limit.
    pub fn nudge(
        &self,
        endpoint: &Endpoint,
        share: Share,
        launch: impl FnOnce(Arc<Flight>),
    ) -> bool {
        self.enter(endpoint, share, launch, |flight| flight.nudge()).is_some()
    }

    fn enter<T>(
        &self,
        endpoint: &Endpoint,
        share: Share,
        launch: impl FnOnce(Arc<Flight>),
        take_part: impl FnOnce(&Arc<Flight>) -> T,
    ) -> Option<T> {
        let mut table = self.0.lock();
        if let Some(flight) = table.open.get(endpoint) {
            return Some(take_part(flight));
        }
        if !table.quota.take(share) {
            return None;
        }
        let flight = Flight::new(endpoint.clone(), share);
        let part = take_part(&flight);
        table.open.insert(endpoint.clone(), flight.clone());
        drop(table);
        launch(flight);
        Some(part)
    }

    /// Closes the flight if there is no demand for it.
    pub(super) fn close_if_idle(&self, flight: &Arc<Flight>, draining: bool) -> Demand {
        let mut table = self.0.lock();
        let demand = flight.demand(draining);
        if matches!(demand, Demand::None) {
            table.close(flight);
        }
        demand
    }

    /// Closes the flight, unless it is closed already, and wakes its passengers.
    pub(super) fn finish(&self, flight: &Arc<Flight>, verdict: Verdict) {
        self.0.lock().close(flight);
        flight.announce(verdict);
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
    fn a_flight_is_closed_only_when_it_has_no_passenger_and_no_call() {
        let (flights, actor, mut launched) = (Flights::new(1), Endpoint::from(actor("a")), None);
        let share = Spaces::default().share(&actor.actor);
        let passenger = flights.join(&actor, share, |flight| launched = Some(flight));
        let flight = launched.unwrap();
        let is_wanted =
            |draining| matches!(flights.close_if_idle(&flight, draining), Demand::Wanted);
        assert!(is_wanted(false));

        let calling = flight.begin_call();
        drop(passenger);
        assert!(is_wanted(false) && is_wanted(true));
        drop(calling);
        assert!(!is_wanted(false) && flights.join_existing(&actor).is_none());
        assert!(flights.nudge(&actor, share, drop), "its part of the limit is free again");
    }
}
