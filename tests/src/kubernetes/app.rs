//! A labelled Service and its workload, which runs `fixtures/kubernetes/app.py`.

use serde_json::{Value, json};

use crate::{client::Reply, docker::setting};

const PROGRAM: &str = include_str!("../../fixtures/kubernetes/app.py");

pub struct App {
    name: String,
    pub service: Value,
    pub workload: Value,
    variables: Vec<Value>,
}

impl App {
    /// A Deployment at zero, with no probe.
    pub fn new(name: &str) -> Self {
        let labels = json!({"app": name});
        let service = json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"name": name, "labels": {"rouse/enabled": "true"}},
            "spec": {"selector": labels, "ports": [
                {"name": "other", "port": 9000},
                {"name": "http", "port": 80, "targetPort": "web"},
            ]},
        });
        let container = json!({
            "name": "app", "image": setting("PYTHON_IMAGE"), "imagePullPolicy": "Never",
            "command": ["python3", "-c", PROGRAM],
            "ports": [{"name": "web", "containerPort": 8000}],
        });
        let workload = json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name},
            "spec": {
                "replicas": 0, "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": {"containers": [container]}},
            },
        });
        Self { name: name.into(), service, workload, variables: Vec::new() }
    }

    /// A workload that is Envoy, which speaks HTTP/1.1 and HTTP/2 and answers at once. Its responses
    /// name its pod in `x-pod`, and the request's protocol in `x-protocol`.
    pub fn envoy(name: &str) -> Self {
        let api = "type.googleapis.com/envoy.extensions.filters";
        let header = |key, value| json!({"header": {"key": key, "value": value}});
        let echoed = [
            header("x-pod", "%HOSTNAME%"),
            header("x-protocol", "%PROTOCOL%"),
            header(
                "x-forwarded",
                "%REQ(x-forwarded-for)% %REQ(x-forwarded-proto)% %REQ(:authority)%",
            ),
        ];
        let route = json!({"match": {"prefix": "/"}, "direct_response": {"status": 200}});
        let host = json!({"name": "all", "domains": ["*"], "routes": [route], "response_headers_to_add": echoed});
        let manager = json!({"name": "http", "typed_config": {
            "@type": format!("{api}.network.http_connection_manager.v3.HttpConnectionManager"),
            "stat_prefix": "app", "route_config": {"virtual_hosts": [host]},
            "http_filters": [{"name": "router", "typed_config": {"@type": format!("{api}.http.router.v3.Router")}}],
        }});
        let address = json!({"socket_address": {"address": "0.0.0.0", "port_value": 8000}});
        let config = json!({"static_resources": {"listeners": [{"address": address, "filter_chains": [{"filters": [manager]}]}]}});
        let command = json!([
            "envoy",
            "--disable-hot-restart",
            "--concurrency",
            "1",
            "--config-yaml",
            config.to_string()
        ]);
        let app = Self::new(name).container("image", setting("GATEWAY_IMAGE").into());
        app.container("command", command)
            .ports(json!([{"name": "http", "port": 80, "targetPort": 8000}]))
    }

    pub fn intercepted(mut self) -> Self {
        self.service["spec"]["selector"]["rouse/intercept"] = "true".into();
        self
    }

    pub fn ports(self, ports: Value) -> Self {
        self.spec("ports", ports)
    }

    /// Sets a field in the Service's spec.
    pub fn spec(mut self, field: &str, value: Value) -> Self {
        self.service["spec"][field] = value;
        self
    }

    /// `CALLS` or `DIES_WITHOUT`, each with a host, or `ONLY_IPV6`.
    pub fn variable(mut self, name: &str, value: &str) -> Self {
        self.variables.push(json!({"name": name, "value": value}));
        self
    }

    pub fn stateful(mut self) -> Self {
        self.workload["kind"] = "StatefulSet".into();
        self
    }

    pub fn headless(mut self) -> Self {
        self.service["spec"]["clusterIP"] = "None".into();
        self
    }

    pub fn unlabelled(mut self) -> Self {
        self.service["metadata"]["labels"] = json!({});
        self
    }

    pub fn replicas(mut self, count: u32) -> Self {
        self.workload["spec"]["replicas"] = count.into();
        self
    }

    pub fn key(mut self, key: &str, value: &str) -> Self {
        self.service["metadata"]["annotations"][format!("rouse/{key}")] = value.into();
        self
    }

    /// `DELAY` before it listens, `WARM_UP` while it answers 500, or `LINGER` after SIGTERM.
    pub fn seconds(self, name: &str, seconds: u32) -> Self {
        self.variable(name, &seconds.to_string())
    }

    pub fn pod(mut self, field: &str, value: Value) -> Self {
        self.workload["spec"]["template"]["spec"][field] = value;
        self
    }

    pub fn container(mut self, field: &str, value: Value) -> Self {
        self.workload["spec"]["template"]["spec"]["containers"][0][field] = value;
        self
    }

    pub fn probed_every(self, seconds: u32) -> Self {
        let probe = json!({"httpGet": {"port": "web"}, "periodSeconds": seconds});
        self.container("readinessProbe", probe)
    }

    pub fn objects(mut self, namespace: &str) -> [Value; 2] {
        let mut variables = std::mem::take(&mut self.variables);
        variables.push(json!({"name": "ACTOR", "value": format!("{namespace}/{}", self.name)}));
        let Self { workload, service, .. } = self.container("env", variables.into());
        [workload, service]
    }
}

#[derive(Debug)]
pub struct Answer {
    pub pod: String,
    pub port: u16,
    pub is_ending: bool,
    /// In seconds since 1970.
    pub listening_since: f64,
}

impl Answer {
    #[track_caller]
    pub fn from_actor(reply: &Reply, actor: &str) -> Self {
        reply.assert_served();
        let text = reply.text();
        let [own, pod, port, state, since] = text.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{reply:?}");
        };
        assert_eq!(own, actor, "the wrong actor answered");
        Self {
            pod: pod.into(),
            port: port.parse().expect("a port"),
            is_ending: state == "ending",
            listening_since: since.parse().expect("a time"),
        }
    }
}
