//! Workloads on a real cluster, which `make test-kubernetes` provides.

mod causes;
mod chart;
mod hazards;
mod labels;
mod sleep;
mod waking;
mod watches;

use futures_util::future::try_join_all;
use rouse_tests::{
    client::{Call, Reply},
    wait::ms,
};

/// Twenty requests a second, for as long as the work takes.
async fn under_load(call: impl Fn() -> Call, work: impl Future<Output = ()>) -> Vec<Reply> {
    let mut calls = Vec::new();
    let load = async {
        loop {
            calls.push(call().start());
            tokio::time::sleep(ms(50)).await;
        }
    };
    tokio::select! {
        biased;
        () = load => {}
        () = work => {}
    }
    try_join_all(calls).await.expect("every call gets a reply")
}
