# On a machine with no Rust, the toolchain that is installed for wasm32 builds everything.
export PATH := $(PATH):$(CURDIR)/.tools/rust/bin
export CARGO_TARGET_DIR := $(CURDIR)/target

TOOL := scripts/install-tool
BIN := .tools/bin
WASM_OUT := target/filter/wasm32-unknown-unknown/wasm
TEST_TOOL := cargo run --locked --release --package rouse-tests --bin

.PHONY: build filter tools test lint simulate chaos bench clean
.NOTPARALLEL:

build: filter
	cargo build --locked --release --package rouse --package rouse-demo
	@# A new file each time, so that a binary that is running is left alone.
	install -m 755 target/release/rouse target/release/rouse-demo dist/

filter:
	@$(TOOL) wasm-cargo
	@mkdir -p dist
	$(BIN)/wasm-cargo build --locked --profile wasm --package rouse-filter
	cargo run --locked --quiet --package rouse-trim -- $(WASM_OUT)/rouse_filter.wasm dist/rouse_filter.wasm

tools:
	@$(TOOL) wasm-cargo envoy valkey-server

test: tools build
	@$(TOOL) wasm-bindgen-test-runner node
	$(BIN)/wasm-cargo test --locked --package rouse-filter
	cargo test --locked --workspace --exclude rouse-partition-tests

lint:
	@$(TOOL) wasm-cargo shellcheck
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/wasm-cargo clippy --locked --package rouse-filter --package rouse-empty-filter --all-targets -- -D warnings
	$(BIN)/shellcheck .ci/run $$(grep -rl '^#!/usr/bin/env bash' scripts)

simulate:
	$(TEST_TOOL) simulate -- $(ARGS)

chaos: tools build
	$(TEST_TOOL) chaos -- $(ARGS)

bench: tools build
	@$(TOOL) wrk
	$(BIN)/wasm-cargo build --locked --profile wasm --package rouse-empty-filter
	$(TEST_TOOL) bench -- $(ARGS)

clean:
	rm -rf dist target
