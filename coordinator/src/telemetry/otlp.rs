//! This module decides where traces go, from `--otlp-endpoint` or from OpenTelemetry's own
//! environment variables, and builds the exporter. `rouse serve` passes the result to `logging`.

use std::{env, time::Duration};

use anyhow::{Context, anyhow, ensure};
use opentelemetry::{Key, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    resource::{EnvResourceDetector, ResourceDetector},
    trace::SdkTracerProvider,
};
use rouse_system::HostPort;

const EXPORT_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether traces are exported, and by which provider.
pub enum TraceExport {
    /// No export was asked for, or the variables turn it off.
    Off,
    /// Traces are sent by OTLP over gRPC through this provider.
    To(SdkTracerProvider),
    /// The variables ask for something that Rouse cannot do, or overrule the flag. A cluster may
    /// set them for every pod, so the error stops the export and not the coordinator.
    Unusable(anyhow::Error),
}

impl TraceExport {
    /// Starts the exporter that `flag` or the variables ask for. `flag` is `--otlp-endpoint`, and
    /// `node` is the default `service.instance.id`. It fails only if the flag was given.
    pub fn start(flag: Option<&str>, node: &str) -> anyhow::Result<Self> {
        let says = |name, word: &str| variable(name).is_some_and(|v| v.eq_ignore_ascii_case(word));
        if let Some(endpoint) = flag {
            check_endpoint("--otlp-endpoint", endpoint)?;
        }
        if says("OTEL_SDK_DISABLED", "true") || says("OTEL_TRACES_EXPORTER", "none") {
            let cause = "OTEL_SDK_DISABLED or OTEL_TRACES_EXPORTER turns it off";
            return Ok(flag.map_or(Self::Off, |_| Self::Unusable(anyhow!(cause))));
        }
        Ok(match (flag, setting("ENDPOINT")) {
            (Some(endpoint), _) => Self::To(provider(endpoint, node)?),
            (None, Some((name, endpoint))) => check_endpoint(&name, &endpoint)
                .and_then(|()| check_protocol())
                .and_then(|()| provider(&endpoint, node))
                .map_or_else(Self::Unusable, Self::To),
            (None, None) => Self::Off,
        })
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Returns the name and value of the `OTEL_EXPORTER_OTLP_` variable that ends in `suffix`. The
/// variable for traces wins over the one for all signals.
fn setting(suffix: &str) -> Option<(String, String)> {
    let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"));
    names.into_iter().find_map(|name| variable(&name).map(|value| (name, value)))
}

fn check_endpoint(source: &str, endpoint: &str) -> anyhow::Result<()> {
    let is_valid = url::Url::parse(endpoint).is_ok_and(|url| {
        url.scheme() == "http" && url.password().is_none() && HostPort::of_url(&url, 80).is_some()
    });
    ensure!(is_valid, "{source}: write http://HOST:PORT, like http://127.0.0.1:4317");
    Ok(())
}

fn check_protocol() -> anyhow::Result<()> {
    match setting("PROTOCOL") {
        Some((name, protocol)) if protocol != "grpc" => {
            Err(anyhow!("{name}: Rouse speaks only grpc; name a gRPC port in --otlp-endpoint"))
        }
        _ => Ok(()),
    }
}

fn provider(endpoint: &str, node: &str) -> anyhow::Result<SdkTracerProvider> {
    let fix = "cannot export traces; check --otlp-endpoint and the OTEL_EXPORTER_OTLP_* variables";
    let exporter = SpanExporter::builder().with_tonic().with_endpoint(endpoint);
    let exporter = exporter.with_timeout(EXPORT_TIMEOUT).build().context(fix)?;
    let given = EnvResourceDetector::new().detect();
    let attribute = |key| Some(given.get(&Key::from_static_str(key))?.to_string());
    let service = variable("OTEL_SERVICE_NAME").or_else(|| attribute("service.name"));
    let instance = attribute("service.instance.id").unwrap_or_else(|| node.to_owned());
    let resource = Resource::builder()
        .with_service_name(service.unwrap_or_else(|| "rouse".into()))
        .with_attribute(KeyValue::new("service.instance.id", instance))
        .build();
    Ok(SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource).build())
}
