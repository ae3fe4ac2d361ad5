//! The link that opens the status page with the operator's token, and the route that it leads to.
//!
//! The token is the link's user name, as in `http://TOKEN@HOST/sign-in/`. A browser leaves that part
//! of a URL out of its history, whereas it records a query or a fragment before any script can remove
//! them. No script can read a URL's user name in every browser, so the route asks for it by HTTP Basic
//! authentication, and hands it to the page.
//!
//! The route grants nothing, since it returns only what its caller has sent. Every other route wants
//! the token as a bearer token, which a browser never sends by itself.

use axum::response::{Html, IntoResponse, Response};
use base64::prelude::*;
use http::{
    HeaderMap, StatusCode,
    header::{AUTHORIZATION, WWW_AUTHENTICATE},
};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rouse_system::HostPort;

/// The route's path. A browser repeats Basic credentials for a whole folder, so this is a folder of
/// its own.
pub const PATH: &str = "/sign-in/";
const PAGE: &str = include_str!("page/sign-in.html");

/// Returns the link that opens the status page at `admin` with the token.
///
/// The token is not the link's password, because Firefox prefers the password that it last used with
/// a user name to the one in a link, and each `rouse run` has a new token.
pub fn link(admin: &HostPort, token: &str) -> String {
    format!("http://{}@{admin}{PATH}", percent_encode(token.as_bytes(), NON_ALPHANUMERIC))
}

/// Asks a browser for the user name in its link, and then answers with a page that keeps that as the
/// token and goes on to the status page. Without a token, the page only goes on.
pub async fn show(headers: HeaderMap) -> Response {
    let token = token_in(&headers).unwrap_or_default();
    // Percent-encoding leaves nothing that has a meaning in HTML.
    let page = Html(PAGE.replace("{token}", &percent_encode(&token, NON_ALPHANUMERIC).to_string()));
    if headers.contains_key(AUTHORIZATION) {
        return page.into_response();
    }
    (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Basic realm=\"Rouse\"")], page).into_response()
}

/// Returns the user name of Basic credentials that have no password. Those that have one did not come
/// from a link, and may be meant for a proxy in front.
fn token_in(headers: &HeaderMap) -> Option<Vec<u8>> {
    let encoded = headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"Basic ")?;
    Some(BASE64_STANDARD.decode(encoded).ok()?.strip_suffix(b":")?.to_vec())
}
