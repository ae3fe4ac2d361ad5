//! The store as one replica reaches it, over a network that can fail.

use std::{future::pending, sync::Arc, time::Duration};

use async_trait::async_trait;
use rouse_core::lease::{
    Acquisition, Channel, Cursor, Lease, LeaseClaim, LeaseStore, LeaseVersion, Notice, StoreError,
    StoreResult, Subscription,
};
use rouse_proto::{ActorId, Reason};
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};

use crate::{
    history::{FaultKind, LifeId, ms},
    server::{Host, Server, now},
    world::{Sabotage, World},
};

/// Below the latest message, so that some operations time out and then run.
const REPLY_TIMEOUT: Duration = ms(1000);

/// One replica's way to the server.
#[derive(Clone)]
pub struct Link {
    pub world: Arc<World>,
    pub host: Arc<Host>,
    pub life: LifeId,
    /// What a starting replica reclaims with is sabotaged apart from the rest.
    pub for_reclaim: bool,
}

impl Link {
    fn suffers(&self, kind: FaultKind) -> bool {
        self.world.is_suffering(self.life, kind)
    }

    /// Never returns if the message is lost.
    async fn travel(&self) {
        let luck = if self.suffers(FaultKind::BadLink) { self.world.roll(0..=3) } else { 3 };
        if luck == 0 || self.suffers(FaultKind::CutOff) {
            pending::<()>().await;
        }
        sleep(if luck == 1 { ms(self.world.roll(0..=1500)) } else { self.world.hop() }).await;
    }

    /// A message that has been sent arrives even if its sender gives up or dies.
    pub async fn ask<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&Arc<Server>, &Self) -> T + Send + 'static,
    ) -> StoreResult<T> {
        let (link, (sender, reply)) = (self.clone(), oneshot::channel());
        tokio::spawn(timeout(REPLY_TIMEOUT * 4, async move {
            link.travel().await;
            if !link.suffers(FaultKind::StoreRestart) {
                let result = operation(&link.host.server(), &link);
                link.travel().await;
                let _ = sender.send(result);
            }
        }));
        let reply = timeout(REPLY_TIMEOUT, reply).await.ok().and_then(Result::ok);
        reply.ok_or_else(|| StoreError("no answer".into()))
    }

    fn is_blind(&self) -> bool {
        self.for_reclaim && self.world.sabotage == Some(Sabotage::BlindReclaim)
    }

    fn relay(&self, server: Arc<Server>, actor: &ActorId, channel: Channel) -> Subscription {
        let mut inner = now(server.store.subscribe(actor, channel.clone()));
        let owner = if let Channel::Presence(owner) = channel { Some(owner) } else { None };
        server.connected_owners.lock().extend(owner.clone());
        let connection = server.connections.lock().entry(self.life).or_default().clone();
        let (link, (sender, notices)) = (self.clone(), mpsc::channel(8));
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    biased;
                    () = connection.cancelled() => break,
                    () = sender.closed() => break sleep(link.world.hop()).await,
                    Some(notice) = inner.next() => link.deliver(sender.downgrade(), notice),
                }
            }
            owner.map(|owner| server.connected_owners.lock().remove(&owner));
        });
        Subscription::new(notices, ())
    }

    fn deliver(&self, to: mpsc::WeakSender<Notice>, notice: Notice) {
        let link = self.clone();
        tokio::spawn(timeout(REPLY_TIMEOUT * 2, async move {
            link.travel().await;
            to.upgrade()?.try_send(notice).ok()
        }));
    }
}

#[async_trait]
impl LeaseStore for Link {
    async fn subscribe(&self, actor: &ActorId, channel: Channel) -> StoreResult<Subscription> {
        let actor = actor.clone();
        self.ask(move |server, link| link.relay(server.clone(), &actor, channel)).await
    }

    async fn acquire(
        &self,
        claim: &LeaseClaim,
        replacing: Option<&LeaseVersion>,
    ) -> StoreResult<bool> {
        let (claim, replacing) = (claim.clone(), replacing.cloned());
        self.ask(move |server, link| {
            server.watch(&link.world, ("acquire", &claim.actor, Some(&claim)), |_| {
                let acquired = now(server.store.acquire(&claim, replacing.as_ref()));
                if acquired {
                    server.holders.lock().insert(claim.actor.clone(), claim.clone());
                }
                acquired
            })
        })
        .await
    }

    async fn acquire_and_begin(&self, claim: &LeaseClaim, floor: u64) -> StoreResult<Acquisition> {
        let claim = claim.clone();
        self.ask(move |server, Self { world, .. }| {
            server.watch(world, ("acquire", &claim.actor, Some(&claim)), |_| {
                let mut acquisition = now(server.store.acquire_and_begin(&claim, floor));
                if acquisition == Acquisition::Granted
                    && world.sabotage == Some(Sabotage::ForgottenHolder)
                {
                    let token = now(server.store.begin_attempt(&claim, floor));
                    acquisition = token.map_or(acquisition, Acquisition::GrantedWithToken);
                }
                if acquisition != Acquisition::Refused {
                    server.holders.lock().insert(claim.actor.clone(), claim.clone());
                }
                if let Acquisition::GrantedWithToken(token) = acquisition {
                    world.history().tokens.push((claim.actor.clone(), token, world.now()));
                }
                acquisition
            })
        })
        .await
    }

    async fn renew(&self, claim: &LeaseClaim, obstacle: Reason) -> StoreResult<bool> {
        let claim = claim.clone();
        self.ask(move |server, _| now(server.store.renew(&claim, obstacle))).await
    }

    async fn begin_attempt(&self, claim: &LeaseClaim, floor: u64) -> StoreResult<Option<u64>> {
        let claim = claim.clone();
        self.ask(move |server, Self { world, .. }| {
            let token = now(server.store.begin_attempt(&claim, floor))?;
            world.history().tokens.push((claim.actor, token, world.now()));
            Some(token)
        })
        .await
    }

    async fn release(&self, claim: &LeaseClaim, notice: Notice) -> StoreResult<bool> {
        let claim = claim.clone();
        self.ask(move |server, Self { world, .. }| {
            server.watch(world, ("release", &claim.actor, Some(&claim)), |holder| {
                let unchecked =
                    holder.filter(|_| world.sabotage == Some(Sabotage::UncheckedRelease));
                now(server.store.release(unchecked.unwrap_or(&claim), notice))
            })
        })
        .await
    }

    async fn reclaim(&self, actor: &ActorId, version: &LeaseVersion) -> StoreResult<bool> {
        let (actor, version) = (actor.clone(), version.clone());
        self.ask(move |server, link| {
            server.watch(&link.world, ("reclaim", &actor, None), |holder| match holder {
                Some(holder) if link.is_blind() => {
                    now(server.store.release(holder, Notice::Released))
                }
                _ => now(server.store.reclaim(&actor, &version)),
            })
        })
        .await
    }

    async fn read(&self, actor: &ActorId) -> StoreResult<Option<Lease>> {
        let actor = actor.clone();
        let lease = self.ask(move |server, _| now(server.store.read(&actor))).await?;
        Ok(lease
            .map(|lease| Lease { holder_absent: lease.holder_absent || self.is_blind(), ..lease }))
    }

    async fn scan(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)> {
        self.ask(move |server, _| now(server.store.scan(cursor))).await
    }

    fn health(&self) -> StoreResult<()> {
        Ok(())
    }
}
