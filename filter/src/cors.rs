//! Letting the scripts of chosen origins read a refusal.

use crate::{host::Pairs, refusal::Refusal};

const EXPOSED: &str = "x-rouse-reason, x-rouse-held-ms, retry-after";

pub fn allow(refusal: &mut Refusal, origins: &[String], request: &impl Pairs) {
    let header = |wanted: &str| {
        let (_, value) = request.pairs().find(|(name, _)| *name == wanted.as_bytes())?;
        str::from_utf8(value).ok().map(str::to_owned)
    };
    let Some(origin) = header("origin") else { return };
    let is_named = origins.contains(&origin);
    if !is_named && !origins.iter().any(|allowed| allowed == "*") {
        return;
    }
    // A script sees nothing of a preflight that fails. This lets one request follow it, which
    // nearly always gets the same refusal.
    if is_named
        && header(":method").as_deref() == Some("OPTIONS")
        && let Some(method) = header("access-control-request-method")
    {
        (refusal.status, refusal.body) = (204, String::new());
        let asked = header("access-control-request-headers").unwrap_or_default();
        refusal.headers.extend([
            ("access-control-allow-methods", method),
            ("access-control-allow-headers", asked),
            ("access-control-max-age", "0".into()),
        ]);
    }
    refusal.headers.extend(is_named.then(|| ("access-control-allow-credentials", "true".into())));
    refusal.headers.extend([
        ("access-control-allow-origin", if is_named { origin } else { "*".into() }),
        ("access-control-expose-headers", EXPOSED.into()),
        ("vary", "origin".into()),
    ]);
}
