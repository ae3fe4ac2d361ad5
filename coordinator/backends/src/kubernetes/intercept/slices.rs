//! This module reads EndpointSlices, which are the gateways' own and those that Rouse writes, and
//! writes the slices that lead an intercepted Service's calls to the gateways.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use k8s_openapi::{
    api::discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{
    Api,
    api::{ListParams, ObjectMeta},
};
use rouse_proto::ActorId;

use crate::kubernetes::{
    KubernetesBackend,
    api::{ApiError, call},
    cache::{Cached, ClusterCache},
    config::Gateways,
    service::{IpFamily, ServiceInfo},
};

/// The label that says which controller a slice belongs to. Kubernetes leaves Rouse's slices alone.
pub const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
/// The label that says which Service a slice is for.
pub const SERVICE_NAME: &str = "kubernetes.io/service-name";
/// A Service has one slice for each of these that it uses.
pub const FAMILIES: [IpFamily; 2] = [IpFamily::V4, IpFamily::V6];

/// What Rouse keeps of an EndpointSlice.
pub struct SliceInfo {
    pub content: SliceContent,
    /// The addresses that still serve, including those of pods that are terminating.
    serving: BTreeSet<IpAddr>,
    version: Option<String>,
}

/// The part of a slice that decides where calls go.
#[derive(Clone, Debug, PartialEq)]
pub struct SliceContent {
    /// The uid of the Service that the slice is deleted with.
    pub owner: String,
    /// The number of each port, by the name that the Service has for it, which may be empty.
    pub ports: BTreeMap<String, u16>,
    /// The addresses that are ready.
    pub ready: BTreeSet<IpAddr>,
}

impl From<EndpointSlice> for SliceInfo {
    fn from(slice: EndpointSlice) -> Self {
        // A condition that is left out counts as true.
        let addresses = |condition: fn(&EndpointConditions) -> Option<bool>| {
            let holds =
                |one: &&Endpoint| one.conditions.as_ref().and_then(condition) != Some(false);
            slice
                .endpoints
                .iter()
                .filter(holds)
                .filter_map(|one| one.addresses.first()?.parse().ok())
                .collect()
        };
        let (ready, serving) = (addresses(|all| all.ready), addresses(|all| all.serving));
        let port =
            |one: EndpointPort| Some((one.name.unwrap_or_default(), one.port?.try_into().ok()?));
        let owner = slice.metadata.owner_references.into_iter().flatten().next().map(|one| one.uid);
        let ports = slice.ports.into_iter().flatten().filter_map(port).collect();
        let content = SliceContent { owner: owner.unwrap_or_default(), ports, ready };
        Self { content, serving, version: slice.metadata.resource_version }
    }
}

impl Cached for SliceInfo {
    const AFFECTS_DISCOVERY: bool = false;
}

impl ClusterCache {
    /// Returns the slice that Rouse has written for a Service in one family, if there is one.
    pub fn slice(&self, actor: &ActorId, family: IpFamily) -> Option<&Arc<SliceInfo>> {
        self.slices.get(&(actor.space()?.into(), slice_name(actor, family)))
    }

    /// Returns the id of each Service that Rouse has written a slice for.
    pub fn actors_with_slices(&self) -> impl Iterator<Item = ActorId> {
        self.slices.keys().filter_map(|(namespace, name)| {
            ActorId::from_parts(Some(namespace), name.rsplit_once("-rouse-")?.0).ok()
        })
    }

    /// Returns the addresses of the gateways that are ready. If none is, it returns those that still
    /// serve while they end, as Kubernetes would use them.
    pub fn gateway_addresses(&self, gateways: &Gateways) -> BTreeSet<IpAddr> {
        if let Gateways::Addresses(addresses) = gateways {
            return addresses.clone();
        }
        let ready: BTreeSet<_> =
            self.gateways.values().flat_map(|one| &one.content.ready).copied().collect();
        if ready.is_empty() {
            self.gateways.values().flat_map(|one| &one.serving).copied().collect()
        } else {
            ready
        }
    }
}

fn slice_name(actor: &ActorId, family: IpFamily) -> String {
    format!("{}-rouse-{}", actor.name(), family.name().to_lowercase())
}

impl KubernetesBackend {
    fn slices_of(&self, actor: &ActorId) -> Api<EndpointSlice> {
        Api::namespaced(self.client.clone(), actor.space().unwrap_or_default())
    }

    /// Gives a Service's slice this content, or with `None` deletes it. It does nothing if the cache
    /// shows that done already, as it may be by another replica.
    pub(super) async fn set_slice(
        &self,
        actor: &ActorId,
        family: IpFamily,
        content: Option<SliceContent>,
    ) -> Result<(), ApiError> {
        let current = self.cache.borrow().slice(actor, family).cloned();
        if current.as_ref().map(|slice| &slice.content) == content.as_ref() {
            return Ok(());
        }
        let Some(content) = content else { return self.delete_slice(actor, family).await };
        let mut slice = build(actor, family, content);
        slice.metadata.resource_version = current.as_ref().and_then(|slice| slice.version.clone());
        let (api, params) = (self.slices_of(actor), Default::default());
        match current {
            Some(_) => {
                call(api.replace(&slice_name(actor, family), &params, &slice)).await.map(drop)
            }
            None => call(api.create(&params, &slice)).await.map(drop),
        }
    }

    /// Returns whether the API server has a slice of Rouse's for a Service. It has none where Rouse has
    /// no right to slices, since interception is then off.
    pub(in crate::kubernetes) async fn has_slices(
        &self,
        actor: &ActorId,
    ) -> Result<bool, ApiError> {
        let own = ListParams::default()
            .labels(&format!("{MANAGED_BY}=rouse,{SERVICE_NAME}={}", actor.name()));
        match call(self.slices_of(actor).list(&own)).await {
            Err(error) if error.is_forbidden() => Ok(false),
            listed => Ok(!listed?.items.is_empty()),
        }
    }

    /// Deletes any slices that Rouse has written for a Service, whatever the cache shows.
    pub(in crate::kubernetes) async fn delete_slices(
        &self,
        actor: &ActorId,
    ) -> Result<(), ApiError> {
        for family in FAMILIES {
            self.delete_slice(actor, family).await?;
        }
        Ok(())
    }

    async fn delete_slice(&self, actor: &ActorId, family: IpFamily) -> Result<(), ApiError> {
        match call(self.slices_of(actor).delete(&slice_name(actor, family), &Default::default()))
            .await
        {
            Err(error) if !error.is_gone() => Err(error),
            _ => Ok(()),
        }
    }
}

impl SliceContent {
    /// Returns the content that leads a Service's calls in one family to the gateways, or `None` if
    /// the Service needs no slice there. `gateway_port` gives the assignment of each of its ports.
    pub fn for_service(
        service: &ServiceInfo,
        family: IpFamily,
        gateways: &BTreeSet<IpAddr>,
        gateway_port: impl Fn(u16) -> Option<u16>,
    ) -> Option<Self> {
        let ports = service.ports.iter().filter_map(|one| {
            Some((one.name.clone().unwrap_or_default(), gateway_port(one.number)?))
        });
        let ready = gateways.iter().copied().filter(|ip| IpFamily::of(*ip) == family).collect();
        let content = Self { owner: service.uid.clone(), ports: ports.collect(), ready };
        (service.families.contains(&family) && !content.ports.is_empty()).then_some(content)
    }
}

fn build(
    actor: &ActorId,
    family: IpFamily,
    SliceContent { owner, ports, ready }: SliceContent,
) -> EndpointSlice {
    let owner = OwnerReference {
        api_version: "v1".into(),
        kind: "Service".into(),
        name: actor.name().into(),
        uid: owner,
        ..OwnerReference::default()
    };
    let endpoint = |ip: IpAddr| Endpoint {
        addresses: vec![ip.to_string()],
        conditions: Some(EndpointConditions { ready: Some(true), ..Default::default() }),
        ..Endpoint::default()
    };
    let port = |(name, number): (String, u16)| EndpointPort {
        name: Some(name),
        port: Some(number.into()),
        ..EndpointPort::default()
    };
    EndpointSlice {
        metadata: ObjectMeta {
            name: Some(slice_name(actor, family)),
            labels: Some(
                [(SERVICE_NAME.into(), actor.name().into()), (MANAGED_BY.into(), "rouse".into())]
                    .into(),
            ),
            owner_references: Some(vec![owner]),
            ..ObjectMeta::default()
        },
        address_type: family.name().into(),
        endpoints: ready.into_iter().map(endpoint).collect(),
        ports: Some(ports.into_iter().map(port).collect()),
    }
}
