# On a machine with no Rust, the toolchain that is installed for wasm32 builds everything.
export PATH := $(PATH):$(CURDIR)/.tools/rust/bin
export CARGO_TARGET_DIR := $(CURDIR)/target

TOOL := scripts/install-tool
BIN := .tools/bin
PYTHON_TOOLS := .tools/example-programs/bin
WASM_OUT := target/filter/wasm32-unknown-unknown/wasm
TEST_TOOL := cargo run --locked --profile harness --package rouse-tests --bin
TOUR := dist/rouse-demo tour --rouse dist/rouse --valkey $(BIN)/valkey-server --envoy $(or $(ENVOY_BIN),$(BIN)/envoy)
RELEASED_COMMIT := 4ad1670
TESTS := cargo test --locked --workspace --exclude rouse-partition-tests
ALSO_ON_OWN_CONFIG := holding:: coordinator_faults:: backend_faults:: stale_routes:: sleep:: sleep_faults:: monitoring::
SAME_ON_EITHER_HOST := cli:: commands:: doctor:: envoy_versions:: examples:: operators:: pasted_settings:: status:: store_faults:: \
  substrate_wire:: unfit_stores::
E2E_TOOLS := node prometheus firefox geckodriver redis-6 redis-7 envoy-oldest envoy-oldest-native example-programs curl nginx psql ssh
IN_DOCKER := env RUST_TEST_THREADS=1 RUST_TEST_NOCAPTURE=1 cargo test --locked --package rouse-partition-tests --test
IN_CLUSTER := scripts/test-in-docker Kubernetes scripts/test-in-cluster
PREFIX ?= $(HOME)/.local

.PHONY: build filter panicking-filter tools demo package install check lint simulate chaos bench bench-kubernetes clean
.PHONY: test test-code test-native test-demo test-install test-manifests test-partition test-compose test-containers test-kubernetes test-upgrade
.NOTPARALLEL:

build: filter
	EMBEDDED_FILTER=$(CURDIR)/dist/rouse_filter.wasm cargo build --locked --release --package rouse --package rouse-demo
	@# A new file each time, so that a binary that is running is left alone.
	install -m 755 target/release/rouse target/release/rouse-demo dist/

filter:
	@$(TOOL) wasm-cargo
	@mkdir -p dist
	$(BIN)/wasm-cargo build --locked --profile wasm --package rouse-filter
	cargo run --locked --quiet --package rouse-trim -- $(WASM_OUT)/rouse_filter.wasm dist/rouse_filter.wasm
ifeq ($(shell uname),Linux)
	cargo build --locked --profile native --package rouse-filter --features native
	install -m 644 target/native/librouse_filter.so dist/
endif

# A native module that panics when a request asks it to, for the test of that path.
panicking-filter:
	cargo build --locked --package rouse-filter --features panic-on-request

tools:
	@$(TOOL) wasm-cargo envoy valkey-server

demo: tools build
	@$(TOUR) $(if $(filter-out 0,$(ONCE)),--once)

package: build
	@scripts/package

install: build
	@scripts/install "$(DESTDIR)$(PREFIX)"

test: test-code test-native test-upgrade test-demo test-manifests test-install test-partition test-containers

test-code: tools build panicking-filter
	@$(TOOL) wasm-bindgen-test-runner $(E2E_TOOLS)
	$(BIN)/wasm-cargo test --locked --package rouse-filter
	$(TESTS)
	OWN_CONFIG=1 $(TESTS) --test e2e -- $(ALSO_ON_OWN_CONFIG)

test-native: tools build panicking-filter
	@$(TOOL) $(E2E_TOOLS)
	FILTER=native $(TESTS) --test e2e -- $(addprefix --skip ,$(SAME_ON_EITHER_HOST))

test-upgrade: export RELEASE := $(CURDIR)/.tools/release-$(RELEASED_COMMIT)
test-upgrade: tools build
	@scripts/build-release $(RELEASED_COMMIT) $(RELEASE)
	$(TESTS) --test upgrade

test-demo: tools build
	$(TOUR) --once

test-manifests: tools build
	@$(TOOL) kustomize helm kubernetes-validate
	scripts/test-manifests

test-install: tools package
	scripts/test-install

test-partition: tools build
	@scripts/test-in-docker partition $(IN_DOCKER) partition

test-compose: tools build
	@$(TOOL) docker-compose
	@scripts/test-in-docker compose $(IN_DOCKER) compose

test-containers: tools build
	@$(TOOL) docker-compose example-programs
	@scripts/test-in-docker container $(TESTS) --test containers

# The cluster has no way out, so cargo fetches and builds first.
test-kubernetes: tools build
	@$(TOOL) kubectl helm example-programs
	$(TESTS) --test kubernetes --no-run
	@$(IN_CLUSTER) $(TESTS) --test kubernetes -- $(ARGS)

check: lint
	$(TESTS) --lib

lint:
	@$(TOOL) wasm-cargo shellcheck selene biome example-programs
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --test upgrade --test containers --test kubernetes --features rouse-filter/native -- -D warnings
	$(BIN)/wasm-cargo clippy --locked --package rouse-filter --package rouse-empty-filter --all-targets -- -D warnings
	$(BIN)/shellcheck $$(grep -rlE '^#!.*sh$$' .ci scripts deploy examples tests)
	cd scripts/selene && ../../$(BIN)/selene ../../coordinator/src/valkey/*.lua
	cd scripts/selene && ../../$(BIN)/selene --config bench.toml ../../tests/src/bin/bench/hosts.lua
	$(BIN)/biome lint --error-on-warnings coordinator/src/server/page.js filter/src/waiting.js
	$(PYTHON_TOOLS)/ruff check --no-cache examples tests/fixtures
	$(PYTHON_TOOLS)/ruff format --no-cache --check examples tests/fixtures
	$(PYTHON_TOOLS)/mypy --strict --explicit-package-bases --cache-dir target/mypy examples

simulate:
	cargo run --locked --profile harness --package rouse-simulation -- $(ARGS)

chaos: tools build
	$(TEST_TOOL) chaos -- $(ARGS)

bench: tools build
	@$(TOOL) wrk example-programs
	$(BIN)/wasm-cargo build --locked --profile wasm --package rouse-empty-filter
	scripts/test-in-docker benchmark $(TEST_TOOL) bench -- $(ARGS)

bench-kubernetes: tools build
	@$(TOOL) kubectl helm example-programs
	cargo build --locked --profile harness --package rouse-tests --bin bench
	@$(IN_CLUSTER) target/harness/bench kubernetes

clean:
	rm -rf dist target
