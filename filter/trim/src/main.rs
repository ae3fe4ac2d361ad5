//! Envoy enters the VM for every callback that a module exports, and the SDK exports them all.
//! This drops those that the filter does not use, so bodies and trailers never reach the VM.

use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use wasm_encoder::{ExportKind, ExportSection, Module, RawSection};
use wasmparser::{ExportSectionReader, ExternalKind, Parser, Payload};

const UNUSED: [&str; 6] = [
    "proxy_on_request_body",
    "proxy_on_request_trailers",
    "proxy_on_response_body",
    "proxy_on_response_trailers",
    "proxy_on_log",
    "proxy_on_done",
];
const REPLACED: &str = "proxy_on_delete";
const REPLACEMENT: &str = "rouse_on_delete";
/// All that Envoy provides. Anything else, such as wasm-bindgen, would fail at load.
const HOST_MODULES: [&str; 2] = ["env", "wasi_snapshot_preview1"];

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [input, output] = arguments.as_slice() else { bail!("usage: rouse-trim IN.wasm OUT.wasm") };
    let linked = fs::read(input).with_context(|| format!("cannot read {input}"))?;

    let mut module = Module::new();
    for payload in Parser::new(0).parse_all(&linked) {
        let payload = payload?;
        if let Payload::ImportSection(imports) = &payload {
            for import in imports.clone().into_imports() {
                let import = import?;
                ensure!(HOST_MODULES.contains(&import.module), "Envoy has no `{}`", import.module);
            }
        }
        if let Payload::ExportSection(exports) = payload {
            module.section(&trim(exports)?);
        } else if let Some((id, range)) = payload.as_section() {
            let range = usize::try_from(range.start)?..usize::try_from(range.end)?;
            module.section(&RawSection { id, data: &linked[range] });
        }
    }
    let trimmed = module.finish();
    // The binary embeds it, and would be built again.
    if fs::read(output).is_ok_and(|old| old == trimmed) {
        return Ok(());
    }
    fs::write(output, trimmed).with_context(|| format!("cannot write {output}"))
}

fn trim(exports: ExportSectionReader) -> Result<ExportSection> {
    let mut kept = ExportSection::new();
    let mut has_replacement = false;
    for export in exports {
        let export = export?;
        let kind = match export.kind {
            ExternalKind::Func => ExportKind::Func,
            ExternalKind::Memory => ExportKind::Memory,
            ExternalKind::Global => ExportKind::Global,
            other => bail!("unexpected export `{}` of kind {other:?}", export.name),
        };
        if export.name == REPLACEMENT {
            has_replacement = true;
            kept.export(REPLACED, kind, export.index);
        } else if export.name != REPLACED && !UNUSED.contains(&export.name) {
            kept.export(export.name, kind, export.index);
        }
    }
    ensure!(has_replacement, "the module does not export {REPLACEMENT}");
    Ok(kept)
}
