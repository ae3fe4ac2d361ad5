//! This module has the table that gives the gateways' ports to the ports of Services, and the rules by
//! which it changes. The table is one ConfigMap that is written by version, so two replicas cannot
//! give one port to two Services. Nothing here makes a call: `upkeep` does that.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::api::core::v1::ConfigMap;
use rouse_catalog::InterceptPorts;
use rouse_proto::{ActorId, timing};
use serde::{Deserialize, Serialize};

use crate::kubernetes::{
    api::ApiError,
    cache::{Cached, ClusterCache},
    notes::Versioned,
};

/// The subject of the ConfigMap that has the table.
pub const PORTS: &str = "intercept-ports";
const REST_SECONDS: i64 = (timing::PORT_REST / 1000).cast_signed();

/// The assignments of the gateways' ports, as they are stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PortTable {
    pub services: BTreeMap<ActorId, ServicePorts>,
}

/// What the table has for one Service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServicePorts {
    /// The Service's assignments, by the gateways' port.
    pub ports: BTreeMap<u16, Assignment>,
    pub standing: Standing,
}

/// Where a Service stands with interception.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// It has the key, whether or not the range had room for its ports.
    Intercepted,
    /// It has kept its label and lost its key. Its callers then bypass the gateways, so it must not be
    /// put to sleep.
    TakenBack,
    /// It has left Rouse, and is in the table only while its ports rest.
    #[default]
    Left,
}

/// What one of the gateways' ports stands for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    /// The number of the Service's own port.
    pub port: u16,
    /// Whether that port stated HTTP when it got this one.
    pub is_http: bool,
    /// When the Service gave the gateways' port up, in seconds since the Unix epoch. The port then
    /// rests, and still leads to the Service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resting_since: Option<i64>,
}

/// What a Service asks of the table.
#[derive(Clone, Debug, PartialEq)]
pub enum Demand {
    /// It is intercepted at these ports of its own. Each comes with whether it speaks HTTP.
    Carried(Vec<(u16, bool)>),
    /// It has the label, and no key.
    Direct,
    /// It has no label, cannot be intercepted, or has gone.
    Nothing,
}

/// The gateways' ports that no Service has, neither in use nor at rest.
pub struct FreePorts {
    range: InterceptPorts,
    http: BTreeSet<u16>,
    tcp: BTreeSet<u16>,
}

impl FreePorts {
    /// Removes a port, and returns whether it was free.
    pub fn claim(&mut self, port: u16) -> bool {
        self.http.remove(&port) || self.tcp.remove(&port)
    }

    fn take(&mut self, is_http: bool) -> Option<u16> {
        if is_http { self.http.pop_first() } else { self.tcp.pop_first() }
    }
}

impl PortTable {
    /// Removes the assignments that have rested long enough, and returns the ports that are free.
    pub fn free_ports(&mut self, range: &InterceptPorts, now: i64) -> FreePorts {
        let [http, tcp] = [true, false].map(|is_http| range.of_kind(is_http).collect());
        let mut free = FreePorts { range: range.clone(), http, tcp };
        self.services.retain(|_, entry| {
            entry
                .ports
                .retain(|_, one| one.resting_since.is_none_or(|since| now < since + REST_SECONDS));
            entry.ports.keys().for_each(|port| _ = free.claim(*port));
            !entry.is_empty()
        });
        free
    }
}

impl ServicePorts {
    /// Returns whether there is nothing to store for the Service.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Returns the last time at which the Service had a port in use, which is `now` if it has one.
    pub fn last_carried(&self, now: i64) -> Option<i64> {
        self.ports.values().map(|one| one.resting_since.unwrap_or(now)).max()
    }

    /// Returns the gateways' port that is in use for one of the Service's own.
    pub fn gateway_port(&self, port: u16) -> Option<u16> {
        let mut in_use = self.ports.iter().filter(|(_, one)| one.resting_since.is_none());
        in_use.find(|(_, one)| one.port == port).map(|(at, _)| *at)
    }

    /// Returns the entry as it has to be for the Service's demand, with new ports taken from `free`.
    /// A port that finds none is left out.
    pub fn meeting(&self, demand: &Demand, free: &mut FreePorts, now: i64) -> Self {
        let standing = match (demand, self.standing) {
            (Demand::Carried(_), _) => Standing::Intercepted,
            (Demand::Direct, Standing::Intercepted | Standing::TakenBack) => Standing::TakenBack,
            _ => Standing::Left,
        };
        let mut next = Self { ports: self.ports.clone(), standing };
        next.ports.values_mut().for_each(|one| _ = one.resting_since.get_or_insert(now));
        let Demand::Carried(wanted) = demand else { return next };
        for &(port, is_http) in wanted {
            // A port that is in use never moves because of the range. During an upgrade the replicas
            // differ on that, and the old gateways do not listen at the new ports.
            let kept = self.gateway_port(port).filter(|at| self.ports[at].is_http == is_http);
            // HTTP works through a port for TCP too, which is better than not at all.
            let chosen = kept
                .or_else(|| self.own_or_free(port, is_http, free))
                .or_else(|| self.own_or_free(port, false, free));
            next.ports
                .extend(chosen.map(|at| (at, Assignment { port, is_http, resting_since: None })));
        }
        next
    }

    /// Returns a gateway port of one kind for a port of the Service. One that it has, or has had, comes
    /// before a new one.
    fn own_or_free(&self, port: u16, is_http: bool, free: &mut FreePorts) -> Option<u16> {
        let fits = |at: u16| free.range.contains(at) && InterceptPorts::takes_http(at) == is_http;
        let own = self.ports.iter().filter(|(at, one)| one.port == port && fits(**at));
        own.min_by_key(|(_, one)| one.resting_since)
            .map(|(at, _)| *at)
            .or_else(|| free.take(is_http))
    }
}

/// The table as the cache keeps it, with an index by the gateways' port.
pub struct StoredPorts {
    /// The table, or why its ConfigMap cannot be read.
    pub table: Result<Versioned<PortTable>, ApiError>,
    /// The Service, and the number of its port, that each of the gateways' ports leads to.
    pub targets: HashMap<u16, (ActorId, u16)>,
}

impl From<ConfigMap> for StoredPorts {
    fn from(found: ConfigMap) -> Self {
        let (table, mut targets) = (Versioned::<PortTable>::parse(found), HashMap::new());
        for (actor, entry) in table.iter().flat_map(|table| &table.value.services) {
            targets.extend(entry.ports.iter().map(|(at, one)| (*at, (actor.clone(), one.port))));
        }
        Self { table, targets }
    }
}

impl Cached for StoredPorts {}

impl ClusterCache {
    /// Returns the table of the gateways' ports, if it exists and can be read.
    pub fn port_table(&self) -> Option<&PortTable> {
        Some(&self.ports.values().next()?.table.as_ref().ok()?.value)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn meet(table: &mut PortTable, name: &str, demand: &Demand, now: i64) -> ServicePorts {
        let mut free = table.free_ports(&"10-15".parse().unwrap(), now);
        let entry = table.services.entry(name.parse().unwrap()).or_default();
        *entry = entry.meeting(demand, &mut free, now);
        entry.clone()
    }

    #[test]
    fn http_falls_back_on_a_port_for_tcp_and_stays_there_whatever_the_range_becomes() {
        let (mut table, http) = (PortTable::default(), Demand::Carried(vec![(80, true)]));
        let given = ["a", "b", "c", "d", "e", "f", "g"]
            .map(|name| meet(&mut table, name, &http, 0).gateway_port(80));
        assert_eq!(given, [Some(10), Some(12), Some(14), Some(11), Some(13), Some(15), None]);
        for range in ["10-99", "10-11", "50-99"] {
            let (entry, mut free) = (
                table.services[&"e".parse().unwrap()].clone(),
                table.free_ports(&range.parse().unwrap(), 0),
            );
            assert_eq!(entry.meeting(&http, &mut free, 0), entry, "{range}");
        }
        for name in ["a", "g"] {
            assert_eq!(meet(&mut table, name, &Demand::Direct, 1).standing, Standing::TakenBack);
        }
        assert_eq!(meet(&mut table, "h", &http, REST_SECONDS).gateway_port(80), None);
        assert_eq!(meet(&mut table, "h", &http, REST_SECONDS + 1).gateway_port(80), Some(10));
        assert_eq!(
            meet(&mut table, "a", &Demand::Direct, 2 * REST_SECONDS).standing,
            Standing::TakenBack
        );
        assert!(meet(&mut table, "a", &Demand::Nothing, 2 * REST_SECONDS).is_empty());
    }

    #[test]
    fn no_port_changes_hands_before_it_has_rested_and_tcp_never_gets_one_for_http() {
        for seed in 0..200 {
            let (mut rng, mut table, mut now) =
                (fastrand::Rng::with_seed(seed), PortTable::default(), 0);
            let mut last_use = HashMap::new();
            for _ in 0..60 {
                now += rng.i64(0..REST_SECONDS / 3);
                for (actor, entry) in &table.services {
                    for (at, one) in
                        entry.ports.iter().filter(|(_, one)| one.resting_since.is_none())
                    {
                        let user = (actor.clone(), one.port);
                        let last = last_use.insert(*at, (user.clone(), now));
                        assert!(
                            last.is_none_or(
                                |(other, then)| other == user || now >= then + REST_SECONDS
                            ),
                            "{seed}"
                        );
                    }
                }
                let wanted: Vec<_> =
                    (0..rng.u16(..3)).map(|number| (80 + number, rng.bool())).collect();
                let demand = [Demand::Direct, Demand::Nothing, Demand::Carried(wanted.clone())]
                    [rng.usize(..5).min(2)]
                .clone();
                let name = ["a", "b", "c"][rng.usize(..3)];
                let entry = meet(&mut table, name, &demand, now);
                assert_eq!(
                    meet(&mut table, name, &demand, now),
                    entry,
                    "{seed}: a second replica agrees"
                );
                for (port, _) in wanted.iter().filter(|(_, is_http)| !is_http) {
                    assert!(
                        !entry.gateway_port(*port).is_some_and(InterceptPorts::takes_http),
                        "{seed}"
                    );
                }
            }
        }
    }

    #[test]
    fn the_stored_format_is_read_and_written_whole() {
        let stored = json!({"services": {
            "shop/api": {"ports": {"20000": {"port": 80, "is_http": true}}, "standing": "intercepted"},
            "shop/db": {"ports": {"20001": {"port": 5432, "is_http": false, "resting_since": 7}}, "standing": "taken_back"},
        }});
        assert_eq!(json!(serde_json::from_str::<PortTable>(&stored.to_string()).unwrap()), stored);
    }
}
