//! The files of the status page, which are built into the binary so that the page loads nothing from
//! anywhere else. They are in the folder `page`, where `main.js` is the place to start.

use axum::{Router, routing::get};
use http::header::CONTENT_TYPE;

const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Each file's path on the admin port, its type and its content.
const FILES: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/page/main.js", SCRIPT, include_str!("page/main.js")),
    ("/page/api.js", SCRIPT, include_str!("page/api.js")),
    ("/page/detail.js", SCRIPT, include_str!("page/detail.js")),
    ("/page/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/page/list.js", SCRIPT, include_str!("page/list.js")),
    ("/page/replica.js", SCRIPT, include_str!("page/replica.js")),
    ("/page/sign-in.js", SCRIPT, include_str!("page/sign-in.js")),
    ("/page/words.js", SCRIPT, include_str!("page/words.js")),
];

/// Returns a router that serves the page's files.
pub fn routes<State: Clone + Send + Sync + 'static>() -> Router<State> {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, content)| {
        router.route(path, get(([(CONTENT_TYPE, kind)], content)))
    })
}
