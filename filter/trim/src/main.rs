//! This build step writes the two Wasm modules that Rouse ships, each without the exports that it does
//! not use, and checks their imports. The Makefile runs it on the linked module.
//!
//! Envoy enters the VM for every callback that a module exports, and the SDK exports them all. With
//! the unused ones removed, trailers never reach the VM, and bodies reach only the module that
//! watches tunnels.

use std::{env, fs, path::Path};

use anyhow::{Context, Result, bail, ensure};
use wasm_encoder::{ExportKind, ExportSection, Module, RawSection};
use wasmparser::{ExportSectionReader, ExternalKind, Parser, Payload};

/// The exports that neither module keeps.
const UNUSED: [&str; 4] =
    ["proxy_on_request_trailers", "proxy_on_response_trailers", "proxy_on_log", "proxy_on_done"];

/// One of the filter's own functions, and the SDK's export in whose place it is exported.
type Wrapper = (&'static str, &'static str);
/// This wrapper also frees cancelled calls.
const ON_DELETE: Wrapper = ("rouse_on_delete", "proxy_on_delete");
/// This wrapper tells the filter that it gets bodies.
const ON_CONFIGURE: Wrapper = ("rouse_on_configure_with_bodies", "proxy_on_configure");

/// One of the modules to write.
struct Trim {
    file: &'static str,
    /// The exports that this module drops besides `UNUSED`.
    dropped: &'static [&'static str],
    wrappers: &'static [Wrapper],
}

const TRIMS: [Trim; 2] = [
    Trim {
        file: "rouse_filter.wasm",
        dropped: &["proxy_on_request_body", "proxy_on_response_body", ON_CONFIGURE.0],
        wrappers: &[ON_DELETE],
    },
    Trim { file: "rouse_filter_tunnels.wasm", dropped: &[], wrappers: &[ON_DELETE, ON_CONFIGURE] },
];
/// The import modules that Envoy provides. Any other, such as wasm-bindgen's, would fail at load.
const HOST_MODULES: [&str; 2] = ["env", "wasi_snapshot_preview1"];

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [input, folder] = arguments.as_slice() else { bail!("usage: rouse-trim IN.wasm FOLDER") };
    let linked = fs::read(input).with_context(|| format!("cannot read {input}"))?;
    for trim in &TRIMS {
        let (trimmed, output) = (trim_module(&linked, trim)?, Path::new(folder).join(trim.file));
        // An unchanged module is not written again, because the `rouse` binary embeds it and would be
        // rebuilt.
        if !fs::read(&output).is_ok_and(|old| old == trimmed) {
            fs::write(&output, trimmed)
                .with_context(|| format!("cannot write {}", output.display()))?;
        }
    }
    Ok(())
}

fn trim_module(linked: &[u8], trim: &Trim) -> Result<Vec<u8>> {
    let mut module = Module::new();
    for payload in Parser::new(0).parse_all(linked) {
        let payload = payload?;
        if let Payload::ImportSection(imports) = &payload {
            for import in imports.clone().into_imports() {
                let import = import?;
                ensure!(HOST_MODULES.contains(&import.module), "Envoy has no `{}`", import.module);
            }
        }
        if let Payload::ExportSection(exports) = payload {
            module.section(&trim_exports(exports, trim)?);
        } else if let Some((id, range)) = payload.as_section() {
            let range = usize::try_from(range.start)?..usize::try_from(range.end)?;
            module.section(&RawSection { id, data: &linked[range] });
        }
    }
    Ok(module.finish())
}

fn trim_exports(exports: ExportSectionReader, trim: &Trim) -> Result<ExportSection> {
    let (mut kept, mut wrapped) = (ExportSection::new(), 0);
    for export in exports {
        let export = export?;
        let kind = match export.kind {
            ExternalKind::Func => ExportKind::Func,
            ExternalKind::Memory => ExportKind::Memory,
            ExternalKind::Global => ExportKind::Global,
            other => bail!("unexpected export `{}` of kind {other:?}", export.name),
        };
        let is_replaced = trim.wrappers.iter().any(|(_, replaced)| *replaced == export.name);
        let is_dropped = UNUSED.contains(&export.name) || trim.dropped.contains(&export.name);
        if let Some((_, replaced)) = trim.wrappers.iter().find(|(own, _)| *own == export.name) {
            wrapped += 1;
            kept.export(replaced, kind, export.index);
        } else if !is_replaced && !is_dropped {
            kept.export(export.name, kind, export.index);
        }
    }
    ensure!(wrapped == trim.wrappers.len(), "the module lacks one of {:?}", trim.wrappers);
    Ok(kept)
}
