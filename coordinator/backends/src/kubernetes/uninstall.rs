//! This module carries out `rouse release`, which the chart runs before `helm uninstall` deletes
//! anything. It leaves every workload running, and deletes what Rouse has stored.
//!
//! The coordinators still run meanwhile. So it first leaves a mark in a ConfigMap, which `sleep` reads
//! before each scale-down.

use std::time::Duration;

use anyhow::{anyhow, ensure};
use k8s_openapi::jiff::Timestamp;
use rouse_proto::{
    ActorId,
    timing::{self, ms},
};
use tokio::time::{Instant, sleep};

use super::{
    KubernetesBackend,
    api::ApiError,
    intercept::{HANDOVER_SECONDS, PORTS, PortTable},
    notes::{Note, Versioned},
    release::Release,
    workload::Workload,
};

/// The subject of the ConfigMap that has the time until which nothing is put to sleep, in seconds
/// since the Unix epoch.
const MARK: &str = "uninstall";
/// The mark ends by itself after this many seconds, in case the uninstall is given up.
const MARKED_SECONDS: i64 = 600;
/// A scale-down that began before the mark has written its note within this time.
const LAST_SLEEPS: Duration = Duration::from_secs(4);
/// A scale-down that is noted and has not arrived in this time is taken to have been given up.
const LATE_SCALE_DOWN: Duration = Duration::from_secs(15);
/// An intercepted HTTP connection has ended after its greatest age, and the 5 s that Envoy then allows.
const LAST_CONNECTIONS: Duration = ms(timing::LONGEST_INTERCEPTED_CONNECTION + 5000);
const POLL: Duration = Duration::from_millis(500);
/// The length of a workload's uid, which is its note's subject. No other subject is as long.
const UID_LENGTH: usize = 36;

impl KubernetesBackend {
    /// Returns whether `rouse release` has lately been run.
    pub(super) async fn is_being_uninstalled(&self) -> Result<bool, ApiError> {
        Ok(self.read::<i64>(MARK).await?.value > Timestamp::now().as_second())
    }

    /// Hands every workload back, and returns what was done. It fails, and changes nothing, while any
    /// Service is intercepted.
    pub(super) async fn prepare_uninstall(&self) -> anyhow::Result<Vec<String>> {
        let explain = |error: ApiError| anyhow!(error.cause);
        let table = self.read::<PortTable>(PORTS).await.map_err(explain)?.value;
        let (mut intercepted, mut taken_back) = (Vec::new(), Vec::new());
        for (actor, entry) in &table.services {
            match self.read_service(actor).await.map_err(explain)? {
                Some(service) if service.asks_for_interception => intercepted.push(actor.as_str()),
                Some(_) => taken_back.push((actor, entry)),
                None => {}
            }
        }
        ensure!(
            intercepted.is_empty(),
            "these Services are intercepted, and their callers would be cut off: {}. Remove the key rouse/intercept from the selector of each, and try again",
            intercepted.join(", ")
        );

        let mut mark = self.read(MARK).await.map_err(explain)?;
        mark.value = Timestamp::now().as_second() + MARKED_SECONDS;
        self.write(&mut mark).await.map_err(explain)?;
        sleep(LAST_SLEEPS).await;
        let mut done = self.release_all().await.map_err(explain)?;

        let now = Timestamp::now().as_second();
        let is_recent =
            |last: i64| now < last + HANDOVER_SECONDS + LAST_CONNECTIONS.as_secs().cast_signed();
        let has_connections =
            taken_back.iter().filter_map(|(_, entry)| entry.last_carried(now)).any(is_recent);
        let give_up = Instant::now() + Duration::from_secs(HANDOVER_SECONDS.unsigned_abs());
        for (actor, _) in taken_back {
            self.finish_handover(actor, give_up).await.map_err(explain)?;
        }
        // Callers may still have connections to the gateways, and need the coordinators until those end.
        if has_connections {
            sleep(LAST_CONNECTIONS).await;
        }
        for subject in
            self.stored_subjects().await.map_err(explain)?.iter().filter(|one| *one != MARK)
        {
            self.delete(&Versioned::<()>::absent(subject)).await.map_err(explain)?;
        }
        done.push(
            "Rouse can be removed now. It puts nothing to sleep for the next 10 minutes.".into(),
        );
        Ok(done)
    }

    /// Waits for the coordinators to delete a Service's slices, which they do once it has a ready pod,
    /// and deletes them itself if that has not happened in time.
    async fn finish_handover(&self, actor: &ActorId, give_up: Instant) -> Result<(), ApiError> {
        while self.has_slices(actor).await? {
            if Instant::now() >= give_up {
                return self.delete_slices(actor).await;
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Releases each workload that has a note, and returns a line for each that was changed or could
    /// not be.
    async fn release_all(&self) -> Result<Vec<String>, ApiError> {
        let (mut done, give_up) = (Vec::new(), Instant::now() + LATE_SCALE_DOWN);
        for uid in
            self.stored_subjects().await?.iter().filter(|subject| subject.len() == UID_LENGTH)
        {
            let Note { workload: path, replicas, .. } = self.read(uid).await?.value;
            let Some(workload) = Workload::named(&path, uid) else { continue };
            loop {
                match self.release(&workload).await {
                    Ok(Release::ScaledUp(count)) => done.push(format!("{path} is scaled from 0 to {count}")),
                    Ok(Release::Undecided) if Instant::now() < give_up => {
                        sleep(POLL).await;
                        continue;
                    }
                    Ok(Release::Unchanged | Release::Undecided) => {}
                    Err(error) if error.is_conflict() => continue,
                    Err(error) if error.is_gone() => {}
                    Err(error) if error.is_forbidden() => done.push(format!(
                        "{path} is in a namespace that has gone, or where Rouse has no rights; if it exists and is at zero, scale it to {}",
                        replicas.max(1)
                    )),
                    Err(error) => return Err(error),
                }
                break;
            }
        }
        Ok(done)
    }
}
