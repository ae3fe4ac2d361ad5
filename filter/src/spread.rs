//! This module chooses the address for one request, when its route has several, as a route to a
//! workload's pods does. `worker::routing` calls it just before the request goes on.

use std::hash::{DefaultHasher, Hasher};

use crate::{cache::RouteTarget, request::ActorRequest};

/// Returns the target among `route`'s that the request goes to. `client_ip` is called only if the
/// route is sticky, and Envoy has to be asked who the client is.
pub fn choose<'a>(
    route: &'a RouteTarget,
    request: &ActorRequest,
    client_ip: impl FnOnce() -> String,
    rng: &mut fastrand::Rng,
) -> &'a RouteTarget {
    let usable = route.all().filter(|one| request.failed_address.as_ref() != Some(&one.address));
    let client = match (route.terms.is_sticky, request.caller, request.client) {
        (true, Some(caller), _) => caller.to_string(),
        (true, None, _) => client_ip(),
        // An NTLM or Negotiate login takes several requests, which have to reach the same server.
        (false, _, Some(connection)) => connection.to_string(),
        // The coordinator has checked only its first address for a request that gets one try. It
        // varies that address, so those requests are spread too.
        (false, _, None) if !request.replayable => return route,
        (false, _, None) => {
            let index = rng.usize(..usable.clone().count().max(1));
            return usable.clone().nth(index).unwrap_or(route);
        }
    };
    usable.max_by_key(|one| weight(&client, &one.address)).unwrap_or(route)
}

/// Returns an address's weight for a client, in rendezvous hashing. Every gateway gets the same
/// weights, and a client moves only when its own address goes, or a new one outweighs it.
fn weight(client: &str, address: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(client.as_bytes());
    hasher.write(address.as_bytes());
    hasher.finish()
}
