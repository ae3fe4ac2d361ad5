//! Passes the linker the one flag that the native module needs. The Wasm build needs none.

fn main() {
    // The native module starts a thread, so it has to stay loaded whatever Envoy's config says.
    if std::env::var_os("CARGO_FEATURE_NATIVE").is_some() {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    }
}
