//! This module adds CORS headers to the filter's own replies, so that scripts on the origins in
//! `cors_origin` can read a refusal. `worker::replying` calls it for each reply.

use crate::{host::Pairs, local_reply::LocalReply};

const EXPOSED: &str = "x-rouse-reason, x-rouse-held-ms, retry-after";

/// Adds CORS headers to a reply, if the request comes from one of `origins`. A named origin may
/// send credentials, and its preflight gets a 204 in place of the refusal. `*` allows neither.
pub fn allow(reply: &mut LocalReply, origins: &[String], request: &impl Pairs) {
    let header = |wanted: &str| {
        let (_, value) = request.pairs().find(|(name, _)| *name == wanted.as_bytes())?;
        str::from_utf8(value).ok().map(str::to_owned)
    };
    let Some(origin) = header("origin") else { return };
    let is_named = origins.contains(&origin);
    if !is_named && !origins.iter().any(|allowed| allowed == "*") {
        return;
    }
    // A script sees nothing of a preflight that fails. Letting the preflight succeed allows one
    // request to follow, which nearly always gets the same refusal.
    if is_named
        && header(":method").as_deref() == Some("OPTIONS")
        && let Some(method) = header("access-control-request-method")
    {
        (reply.status, reply.body) = (204, String::new());
        let asked = header("access-control-request-headers").unwrap_or_default();
        reply.headers.extend([
            ("access-control-allow-methods", method),
            ("access-control-allow-headers", asked),
            ("access-control-max-age", "0".into()),
        ]);
    }
    reply.headers.extend(is_named.then(|| ("access-control-allow-credentials", "true".into())));
    reply.headers.extend([
        ("access-control-allow-origin", if is_named { origin } else { "*".into() }),
        ("access-control-expose-headers", EXPOSED.into()),
        ("vary", "origin".into()),
    ]);
}
