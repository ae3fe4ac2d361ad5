//! A lease holder is cut off in mid-resume, with requests held on both replicas.

mod cluster;

use anyhow::{Result, bail};
use cluster::{Cluster, Link};
use rouse_demo::deployment::{Deployment, Herd, NODES, until};

const HERD: usize = 20;

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_cut_off_from_valkey_is_replaced() -> Result<()> {
    replace_holder("Valkey", &[Link::Valkey]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_cut_off_from_valkey_and_then_envoy_is_replaced() -> Result<()> {
    replace_holder("Valkey, then Envoy", &[Link::Valkey, Link::Envoy]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_cut_off_from_envoy_keeps_its_lease_while_its_requests_move() -> Result<()> {
    let cluster = Cluster::start().await?;
    let demo = cluster.demo;
    let (actor, herd, holder) = hold_on_both_replicas(demo).await?;

    let cut = cluster.cut(holder, Link::Envoy)?;
    let have_moved = async || Ok((demo.status(1 - holder).await?["waiters"] == HERD).then_some(()));
    until("every request waits on the other replica", have_moved).await?;
    println!("cut from Envoy: the requests moved after {} ms", cut.at.elapsed()?.as_millis());

    herd.all_served().await?;
    assert_eq!(demo.resume_calls(&actor).await?.len(), 1);
    cut.heal()?;
    works_again(&cluster, holder).await
}

async fn replace_holder(what: &str, links: &[Link]) -> Result<()> {
    let cluster = Cluster::start().await?;
    let demo = cluster.demo;
    let (actor, herd, holder) = hold_on_both_replicas(demo).await?;

    let cuts = links.iter().map(|link| cluster.cut(holder, *link)).collect::<Result<Vec<_>>>()?;
    herd.all_served().await?;
    let [_, restart] = demo.takeover(&actor).await?;
    let took = restart.time_since(cuts[0].at).as_millis();
    println!("cut from {what}: the resume restarted after {took} ms");

    until_store_is_down(demo, holder).await?;
    cuts.into_iter().try_for_each(|cut| cut.heal())?;
    works_again(&cluster, holder).await
}

/// Returns an actor in mid-resume, its requests, and its lease holder. On a busy machine a replica
/// can miss a health check, and Envoy then sends it no request, so another actor is tried.
async fn hold_on_both_replicas(demo: Deployment) -> Result<(String, Herd, usize)> {
    for actor in ["slow-first", "slow-second", "slow-third"] {
        let herd = demo.send_herd(actor, HERD);
        let holder = demo.until_held(&herd).await?;
        if demo.status(1 - holder).await?["waiters"] != 0 {
            return Ok((actor.into(), herd, holder));
        }
        herd.all_served().await?;
        demo.until_healthy(NODES.len()).await?;
    }
    bail!("Envoy sent every request to one replica, three times over")
}

async fn until_store_is_down(demo: Deployment, node: usize) -> Result<()> {
    let is_down = async || Ok((demo.status(node).await?["store"]["up"] == false).then_some(()));
    until("the holder reports that it has lost Valkey", is_down).await
}

/// With the other replica out of Envoy's reach, only the healed one can wake the next actor.
async fn works_again(cluster: &Cluster, healed: usize) -> Result<()> {
    cluster.demo.until_healthy(NODES.len()).await?;
    cluster.cut(1 - healed, Link::Envoy)?;
    cluster.demo.send_herd("next", HERD).all_served().await
}
