//! A real `rouse serve`.

use std::process::Command;

use rouse_proto::v1::{WakeRequest, WakeResponse, wake_response::Outcome};
use serde_json::Value;

use crate::{
    certs::Secrets,
    client::{Call, sum_samples},
    grpc::GrpcClient,
    ports::Port,
    process::{Process, rouse},
    wait::until,
};

/// `rouse` in a mount namespace of its own, where this file stands in for /etc/hosts and the
/// only name server is on loopback.
pub fn rouse_with_hosts(subcommand: &str, hosts: &str, files: &Secrets) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c"]).env("RESOLV_MULTI", "on");
    command.arg(r#"mount --bind "$0" /etc/hosts && mount --bind "$1" /etc/resolv.conf && shift && exec "$@""#);
    command.args([files.put("hosts", hosts), files.put("resolv.conf", "nameserver 127.0.0.1\n")]);
    command.arg(rouse(subcommand).get_program()).arg(subcommand);
    command
}

pub struct Replica {
    pub process: Process,
    pub listen: Port,
    pub admin: Port,
}

impl Replica {
    pub async fn start(flags: &[impl AsRef<str>]) -> Self {
        Self::start_as(rouse("serve"), flags).await
    }

    /// `serve` may wrap `rouse serve` in another program.
    pub async fn start_as(mut serve: Command, flags: &[impl AsRef<str>]) -> Self {
        let (listen, admin) = (Port::free(), Port::free());
        serve.args(["--listen", &listen.to_string(), "--admin-listen", &admin.to_string()]);
        serve.args(flags.iter().map(AsRef::as_ref));
        let mut replica = Self { process: Process::start(serve), listen, admin };
        replica.until_ready().await;
        replica
    }

    pub async fn restart(&mut self) {
        self.process.restart();
        self.until_ready().await;
    }

    /// As a rolling restart does it.
    pub async fn drain_and_restart(&mut self) {
        self.process.terminate();
        assert!(self.process.exit().await.success(), "a drain ends in success");
        self.restart().await;
    }

    async fn until_ready(&mut self) {
        self.process.until_ready(&self.admin, "/readyz").await;
    }

    pub fn admin(&self, path: &str) -> Call {
        Call::get(self.admin.address, path)
    }

    pub async fn status(&self) -> Value {
        self.admin("/status").send().await.json()
    }

    pub async fn metric(&self, series: &str) -> f64 {
        self.find_metric(series).await.unwrap_or_else(|| panic!("the replica has no {series}"))
    }

    async fn find_metric(&self, series: &str) -> Option<f64> {
        sum_samples(&self.admin("/metrics").send().await.text(), series)
    }

    pub async fn until_metric(&self, series: &str, value: usize) {
        let what = format!("{series} is {value}");
        until(&what, async || self.find_metric(series).await == Some(value as f64)).await;
    }

    pub async fn waiters(&self) -> usize {
        self.metric("rouse_waiters").await as usize
    }

    /// Calls this very replica, where Envoy would choose one.
    pub fn wake(&self, actor: &str, hold_ms: u64) -> tokio::task::JoinHandle<Outcome> {
        let address = self.listen.address;
        let request = WakeRequest { actor: actor.into(), ..WakeRequest::default() };
        tokio::spawn(async move {
            let client = GrpcClient::connect(address, "rouse").await;
            let client = client.with("grpc-timeout", &format!("{hold_ms}m"));
            let reply = client.unary::<_, WakeResponse>("/rouse.v1.Coordinator/Wake", request);
            reply.await.expect("a reply").into_inner().outcome.expect("an outcome")
        })
    }
}
