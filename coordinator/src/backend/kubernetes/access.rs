//! The rights that Rouse needs, for `rouse doctor`.

use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use kube::Api;

use super::{Cluster, api::call};

/// A group, a resource and verbs.
type Right = (&'static str, &'static str, &'static [&'static str]);

const WHERE_ACTORS_ARE: [Right; 7] = [
    ("", "services", &["list", "watch"]),
    ("", "pods", &["list", "watch"]),
    ("", "events", &["create", "list"]),
    ("apps", "deployments", &["list", "watch"]),
    ("apps", "statefulsets", &["list", "watch"]),
    ("apps", "deployments/scale", &["get", "patch"]),
    ("apps", "statefulsets/scale", &["get", "patch"]),
];
const AT_HOME: [Right; 1] = [("", "configmaps", &["get", "create", "update", "delete"])];

impl Cluster {
    /// A question for each place, and what is lacking there.
    pub async fn check_rights(&self) -> Vec<(String, Result<(), String>)> {
        let home = Some(self.client.default_namespace().to_owned());
        let places = self.namespaces.iter().map(|one| ("run actors", one, &WHERE_ACTORS_ARE[..]));
        let mut findings = Vec::new();
        for (what, namespace, rights) in places.chain([("keep its notes", &home, &AT_HOME[..])]) {
            let place = namespace.as_deref().unwrap_or("every namespace");
            findings
                .push((format!("Rouse may {what} in {place}"), self.has(namespace, rights).await));
        }
        findings
    }

    async fn has(&self, namespace: &Option<String>, rights: &[Right]) -> Result<(), String> {
        let (api, mut lacking) = (Api::all(self.client.clone()), Vec::new());
        for (group, path, verbs) in rights {
            let mut parts = path.split('/').map(str::to_owned);
            let (resource, subresource) = (parts.next(), parts.next());
            for verb in *verbs {
                let resource_attributes = Some(ResourceAttributes {
                    namespace: namespace.clone(),
                    group: Some(group.to_string()),
                    resource: resource.clone(),
                    subresource: subresource.clone(),
                    verb: Some(verb.to_string()),
                    ..ResourceAttributes::default()
                });
                let spec =
                    SelfSubjectAccessReviewSpec { resource_attributes, ..Default::default() };
                let review = SelfSubjectAccessReview { spec, ..Default::default() };
                let answer = call(api.create(&Default::default(), &review)).await;
                if !answer.map_err(|error| error.cause)?.status.is_some_and(|status| status.allowed)
                {
                    lacking.push(format!("{verb} {path}"));
                }
            }
        }
        lacking
            .is_empty()
            .then_some(())
            .ok_or_else(|| format!("RBAC lacks: {}", lacking.join(", ")))
    }
}
