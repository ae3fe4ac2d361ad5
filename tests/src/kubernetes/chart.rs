//! Rouse as the chart installs it, by the manual's own commands.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::{Namespace, shell};
use crate::{
    client::{Call, host_of},
    docker::setting,
    guide::{Reader, blocks_in},
    ports::Port,
    run::Folder,
};

const GUIDE: &str = include_str!("../../../docs/kubernetes.md");

/// The chart's release in `home`, for the Services in `apps`.
pub struct Chart<'a> {
    pub home: &'a Namespace,
    pub apps: &'a Namespace,
    pub folder: Folder,
}

impl<'a> Chart<'a> {
    /// Runs the guide's first commands, with its values but for images and sizes that suit a small
    /// cluster.
    pub async fn install(home: &'a Namespace, apps: &'a Namespace) -> Self {
        Self::install_with(home, apps, |_| {}).await
    }

    /// Installs the chart in the same way, after a change to those values.
    pub async fn install_with(
        home: &'a Namespace,
        apps: &'a Namespace,
        change: impl FnOnce(&mut Value),
    ) -> Self {
        let guide = blocks_in(GUIDE, "yaml")
            .next()
            .expect("values")
            .replace("[shop]", &format!("[{}]", apps.name));
        let mut values: Value = serde_norway::from_str(&guide).expect("YAML");
        for (part, image) in
            [("coordinator", "ROUSE"), ("gateway", "GATEWAY"), ("valkey", "VALKEY")]
        {
            values[part]["image"] = setting(&format!("{image}_IMAGE")).into();
            values[part]["resources"] = json!({"requests": {"cpu": "50m"}});
        }
        values["imagePullPolicy"] = "Never".into();
        values["gateway"]["maxHoldSeconds"] = 30.into();
        values["gateway"]["args"] = json!(["--hold=30s"]);
        change(&mut values);
        let chart = Self { home, apps, folder: Folder::default() };
        chart.folder.write("my-values.yaml", &values.to_string());
        chart.follow(blocks_in(GUIDE, "sh").next().expect("commands")).await;
        chart
    }

    /// Runs commands from the manual, in this test's namespaces.
    pub async fn follow(&self, commands: &str) -> String {
        shell(&self.in_own_namespaces(commands), "").await
    }

    /// Follows the guide's session that puts `web` to sleep and wakes it through a forwarded port.
    pub async fn try_it_out(&self) {
        let (session, port) =
            (blocks_in(GUIDE, "console").last().expect("a session"), Port::free());
        let session = self
            .in_own_namespaces(session)
            .replace("kubectl", &format!("kubectl --kubeconfig {}", setting("TEST_KUBECONFIG")))
            .replace(".shop.", &format!(".{}.", self.apps.name))
            .replace("8080", &port.number().to_string());
        Reader::default().follow(&format!("```console\n{session}```")).await;
    }

    fn in_own_namespaces(&self, commands: &str) -> String {
        let here = |name| self.folder.path(name).display().to_string();
        commands
            .replace("--namespace rouse", &format!("--namespace {}", self.home.name))
            .replace("--namespace shop", &format!("--namespace {}", self.apps.name))
            .replace("://shop", &format!("://{}", self.apps.name))
            .replace("shop/", &self.apps.actor(""))
            .replace("examples/preview", &here("preview"))
            .replace("my-values.yaml", &here("my-values.yaml"))
    }

    /// Returns a function that makes a request to one of the apps, through the gateways' Service.
    pub async fn visitor(&self) -> impl Fn(&str) -> Call + '_ {
        let gateway: SocketAddr = self.home.service_address("rouse-gateway", 80).await;
        move |app| Call::new(gateway, &host_of(&self.apps.actor(app), "apps.example.com"))
    }

    /// Runs commands that replace the pods of some of Rouse's Deployments, and waits until the old ones
    /// have gone.
    pub async fn roll(&self, deployments: &str, commands: &str) {
        let both = "deployment/rouse-gateway deployment/rouse-coordinator";
        self.home.kubectl(&format!("rollout status {both}")).await;
        let own = format!("get pods -l 'app.kubernetes.io/name in ({deployments})' --output name");
        let old = self.home.kubectl(&own).await.replace('\n', " ");
        self.follow(commands).await;
        self.home.kubectl(&format!("wait --for delete --timeout 200s {old}")).await;
    }
}
