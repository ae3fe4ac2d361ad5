//! This module lists the RBAC rights that Rouse needs, and asks the API server whether it has them,
//! for `rouse doctor`.

use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use kube::Api;

use super::{KubernetesBackend, api::call, config::Gateways};

/// An API group, a resource in it, and the verbs that Rouse needs on that resource.
type Right = (&'static str, &'static str, &'static [&'static str]);

const ACTOR_NAMESPACE_RIGHTS: [Right; 7] = [
    ("", "services", &["list", "watch"]),
    ("", "pods", &["list", "watch"]),
    ("", "events", &["create", "list"]),
    ("apps", "deployments", &["list", "watch"]),
    ("apps", "statefulsets", &["list", "watch"]),
    ("apps", "deployments/scale", &["get", "patch"]),
    ("apps", "statefulsets/scale", &["get", "patch"]),
];
const OWN_NAMESPACE_RIGHTS: [Right; 1] =
    [("", "configmaps", &["get", "create", "update", "delete"])];

const SELECTOR_RIGHTS: [Right; 1] = [("", "namespaces", &["list", "watch"])];
const SLICE_RIGHTS: [Right; 1] =
    [("discovery.k8s.io", "endpointslices", &["list", "watch", "create", "update", "delete"])];
const GATEWAY_RIGHTS: [Right; 1] = [("discovery.k8s.io", "endpointslices", &["list", "watch"])];
const PORT_TABLE_RIGHTS: [Right; 1] = [("", "configmaps", &["list", "watch"])];

impl KubernetesBackend {
    /// Returns a finding for each watched namespace and for Rouse's own, which names any right that
    /// Rouse lacks there.
    pub async fn check_rights(&self) -> Vec<(String, Result<(), String>)> {
        let home = Some(self.client.default_namespace().to_owned());
        let everywhere = |what, rights: &'static [Right]| {
            self.namespaces.iter().map(move |one| (what, one.clone(), rights))
        };
        let mut places: Vec<_> = everywhere("run actors", &ACTOR_NAMESPACE_RIGHTS).collect();
        places.push(("keep its notes", home.clone(), &OWN_NAMESPACE_RIGHTS));
        if self.namespace_selector.is_some() {
            places.push(("read the labels", None, &SELECTOR_RIGHTS));
        }
        if let Some(interception) = &self.interception {
            places.extend(everywhere("intercept calls", &SLICE_RIGHTS));
            places.push(("follow the gateways' ports", home, &PORT_TABLE_RIGHTS));
            if let Gateways::Service { namespace, .. } = &interception.gateways {
                places.push(("find the gateways", Some(namespace.clone()), &GATEWAY_RIGHTS));
            }
        }
        let mut findings = Vec::new();
        for (what, namespace, rights) in places {
            let place = namespace.as_deref().unwrap_or("every namespace");
            let outcome = self.has(&namespace, rights).await;
            findings.push((format!("Rouse may {what} in {place}"), outcome));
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
                let answer = answer.map_err(|error| error.cause)?;
                if !answer.status.is_some_and(|status| status.allowed) {
                    lacking.push(format!("{verb} {path}"));
                }
            }
        }
        if lacking.is_empty() { Ok(()) } else { Err(format!("RBAC lacks: {}", lacking.join(", "))) }
    }
}
