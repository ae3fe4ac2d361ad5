//! This module writes the Kubernetes Events by which `kubectl describe` shows what Rouse has done.
//! It also reads a StatefulSet's Events, to learn why it has no pods.

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api,
    api::{ListParams, ObjectMeta},
};
use rouse_system::Digest;
use tracing::warn;

use super::{KubernetesBackend, api::call, workload::Workload};

impl KubernetesBackend {
    /// Creates an Event on the workload in the background, so that no request waits for it. `kind`
    /// is `Normal` or `Warning`.
    pub(super) fn record_event(
        &self,
        workload: &Workload,
        kind: &str,
        reason: &str,
        message: String,
    ) {
        tokio::spawn(self.create(fastrand::u64(..), workload.reference(), kind, reason, message));
    }

    /// Returns a future that creates a warning Event on `subject`. The Event's name comes from its
    /// content, so all replicas and all tries together make only one.
    pub(super) fn report_warning(
        &self,
        subject: ObjectReference,
        reason: &str,
        problem: &str,
    ) -> impl Future<Output = ()> + use<> {
        let id = Digest::default().texts(subject.uid.as_slice()).text(problem).number();
        self.create(id, subject, "Warning", reason, problem.into())
    }

    fn create(
        &self,
        id: u64,
        subject: ObjectReference,
        kind: &str,
        reason: &str,
        message: String,
    ) -> impl Future<Output = ()> + use<> {
        let namespace = subject.namespace.as_deref().unwrap_or_default();
        let (api, now) = (Api::namespaced(self.client.clone(), namespace), Time(Timestamp::now()));
        let event = Event {
            metadata: ObjectMeta { name: Some(format!("rouse.{id:x}")), ..ObjectMeta::default() },
            involved_object: subject,
            type_: Some(kind.into()),
            reason: Some(reason.into()),
            message: Some(message),
            source: Some(EventSource { component: Some("rouse".into()), host: None }),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now),
            count: Some(1),
            ..Event::default()
        };
        async move {
            match call(api.create(&Default::default(), &event)).await {
                Err(error) if !error.is_conflict() => {
                    warn!(cause = error.cause, "cannot record an Event")
                }
                _ => {}
            }
        }
    }

    /// Returns why a StatefulSet could not create a pod, if that was the last thing that its
    /// controller tried.
    pub(super) async fn last_refusal(&self, workload: &Workload) -> Option<String> {
        let api: Api<Event> = Api::namespaced(self.client.clone(), &workload.namespace);
        let own = format!("involvedObject.uid={},source=statefulset-controller", workload.uid);
        let events = call(api.list(&ListParams::default().fields(&own))).await.ok()?;
        let is_refusal = |event: &Event| event.reason.as_deref() == Some("FailedCreate");
        let last =
            events.into_iter().max_by_key(|one| (one.last_timestamp.clone(), is_refusal(one)));
        last.filter(is_refusal)?.message
    }
}
