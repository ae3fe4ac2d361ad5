# On a machine with no Rust, the toolchain that is installed for wasm32 builds everything.
export PATH := $(PATH):$(CURDIR)/.tools/rust/bin
export CARGO_TARGET_DIR := $(CURDIR)/target
# Cargo and the scripts choose their own number of jobs, whatever `make -j` is given.
unexport MAKEFLAGS MFLAGS

BIN := .tools/bin
PYTHON_TOOLS := .tools/example-programs/bin
WASM_OUT := target/filter/wasm32-unknown-unknown/wasm
TEST_TOOL := cargo run --locked --profile harness --package rouse-tests --bin
TOUR := tour --envoy $(or $(ENVOY_BIN),$(BIN)/envoy)
RELEASED_COMMIT := 4ad1670
TESTS := cargo test --locked --workspace
# Most end-to-end tests wait on timers, so more of them run at once than there are cores.
export RUST_TEST_THREADS ?= $(shell echo $$((2 * $$(getconf _NPROCESSORS_ONLN))))
# These tests go through something that each of the filter's hosts does in its own way, such as
# holding a body, calling a coordinator or running a timer. A name matches any test that contains it.
HOST_DEPENDENT := clients_apart:: coordinator_faults:: holding:: late_replies:: limits:: listed:: meshes:: monitoring:: own_envoy:: \
  passive_streams:: ports:: protocols:: quiet_connections:: refusals:: requests:: sandboxes:: shapes:: slow_clients:: stale_routes:: warm_routes:: \
  a_stall_of_envoy a_stream_of_any_kind a_tunnel_ an_actor_restored asks_before_it_uploads cached_requests_keep held_client_sent \
  one_command_serves page_load_gets refused_connection request_ids_reach the_access_log
NATIVE_TESTS := FILTER=native $(TESTS) --test e2e -- $(HOST_DEPENDENT)
E2E_TOOLS := helm node prometheus firefox geckodriver redis-6 redis-7 envoy-oldest envoy-oldest-native example-programs curl nginx psql ssh ttyd llama-server
IN_DOCKER := env RUST_TEST_THREADS=1 RUST_TEST_NOCAPTURE=1 $(TESTS) --test
IN_CLUSTER := scripts/test-in-docker Kubernetes scripts/test-in-cluster
PREFIX ?= $(HOME)/.local

.PHONY: build filter panicking-filter tools demo package install check lint simulate chaos bench bench-kubernetes clean
.PHONY: test test-code test-native test-demo test-install test-manifests test-partition test-compose test-containers test-kubernetes test-upgrade
.PHONY: generate images test-packages test-programs test-wasm wasm-filter

# `tool-NAME` installs that tool into .tools/bin, unless it is there already.
tool-%:
	@scripts/install-tool $*

build: filter
	EMBEDDED_FILTERS=$(CURDIR)/dist cargo build --locked --release --package rouse --package rouse-demo
	@# A new file each time, so that a binary that is running is left alone.
	install -m 755 target/release/rouse target/release/rouse-demo dist/

wasm-filter: tool-wasm-cargo
	@mkdir -p dist
	$(BIN)/wasm-cargo build --locked --profile wasm --package rouse-filter
	cargo run --locked --quiet --package rouse-trim -- $(WASM_OUT)/rouse_filter.wasm dist

filter: wasm-filter
ifeq ($(shell uname),Linux)
	cargo build --locked --profile native --package rouse-filter --features native
	install -m 644 target/native/librouse_filter.so dist/
endif

# A native module that panics when a request asks it to, for the test of that path. It is built
# together with that test, so that it shares the dependencies that the tests have compiled.
panicking-filter:
	cargo build --locked --workspace --lib --test e2e --features rouse-filter/panic-on-request

# Writes the files that are committed and that the binary prints.
generate: build
	dist/rouse check --schema >docs/rouse.schema.json
	dist/rouse manual flags >docs/reference/flags.md
	dist/rouse manual keys >docs/reference/keys.md
	scripts/own-config >envoy/own-config.yaml

tools: tool-wasm-cargo tool-envoy tool-valkey-server

# The tour needs no speed, so its programs are not optimized, and the native filter is not built. It
# uses Valkey if one is installed or can be, and otherwise says which step it leaves out.
demo: tool-envoy wasm-filter
	@scripts/install-tool valkey-server 2>/dev/null || true
	EMBEDDED_FILTERS=$(CURDIR)/dist cargo build --locked --package rouse --package rouse-demo
	@PATH="$(CURDIR)/$(BIN):$$PATH" target/debug/rouse-demo $(TOUR) --rouse target/debug/rouse $(if $(filter-out 0,$(ONCE)),--once)

package: tool-envoy build
	@scripts/package

images: package
	@scripts/release/images dist/rouse-*.tar.gz dist/images

install: build
	@scripts/install "$(DESTDIR)$(PREFIX)"

test: test-code test-containers test-partition test-install test-packages test-wasm test-manifests test-demo

# Every test is compiled before any runs, so that none has to wait for cargo's lock.
test-programs:
	$(TESTS) --no-run --lib --bins --test '*'

test-code: tools build test-programs panicking-filter $(E2E_TOOLS:%=tool-%)
	$(TESTS)
	$(NATIVE_TESTS)

test-wasm: tool-wasm-cargo tool-node
	nice $(BIN)/wasm-cargo test --locked --package rouse-filter

test-native: tools build panicking-filter $(E2E_TOOLS:%=tool-%)
	$(NATIVE_TESTS)

test-upgrade: export RELEASE := $(CURDIR)/.tools/release-$(RELEASED_COMMIT)
test-upgrade: tools build
	@scripts/build-release $(RELEASED_COMMIT) $(RELEASE)
	$(TESTS) --test upgrade

test-demo: tools build
	dist/rouse-demo $(TOUR) --rouse dist/rouse --valkey $(BIN)/valkey-server --once

test-manifests: tools build tool-kustomize tool-helm tool-kubernetes-validate
	scripts/test-manifests

test-install: tools package tool-skopeo
	scripts/test-filter-image
	scripts/test-install

test-packages: tools package tool-debian-root
	@scripts/test-in-docker package scripts/test-packages

test-partition: tools build test-programs
	@scripts/test-in-docker partition $(IN_DOCKER) partition

test-compose: tools build test-programs tool-docker-compose
	@scripts/test-in-docker compose $(IN_DOCKER) compose

test-containers: tools build test-programs tool-docker-compose tool-example-programs
	@scripts/test-in-docker container $(TESTS) --test containers

test-kubernetes: tools build test-programs tool-kubectl tool-helm tool-example-programs tool-nginx tool-psql
	@$(IN_CLUSTER) $(TESTS) --test kubernetes -- $(ARGS)

check: lint
	$(TESTS) --lib

lint: tool-wasm-cargo tool-actionlint tool-shellcheck tool-selene tool-biome tool-example-programs
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --features rouse-filter/native -- -D warnings
	@# The suites that need Docker or a cluster are no part of `--all-targets`.
	cargo clippy --locked --workspace --test '*' --features rouse-filter/native -- -D warnings
	$(BIN)/wasm-cargo clippy --locked --package rouse-filter --package rouse-empty-filter --all-targets -- -D warnings
	$(BIN)/shellcheck $$(grep -rlE '^#!.*sh$$' .ci scripts deploy examples tests)
	$(BIN)/actionlint -shellcheck $(BIN)/shellcheck .github/workflows/*
	cd scripts/selene && ../../$(BIN)/selene ../../coordinator/valkey/src/*.lua
	cd scripts/selene && ../../$(BIN)/selene --config bench.toml ../../tests/src/bin/bench/hosts.lua
	$(BIN)/biome lint --error-on-warnings coordinator/src/server/page filter/src/waiting.js scripts/run-wasm-tests.mjs
	$(PYTHON_TOOLS)/ruff check --no-cache examples tests/fixtures
	$(PYTHON_TOOLS)/ruff format --no-cache --check examples tests/fixtures
	$(PYTHON_TOOLS)/mypy --strict --explicit-package-bases --cache-dir target/mypy examples

simulate:
	cargo run --locked --profile harness --package rouse-simulation -- $(ARGS)

chaos: tools build
	$(TEST_TOOL) chaos -- $(ARGS)

# With AGAINST=COMMIT, that commit is built too, and the two are compared.
bench: tools build tool-wrk tool-helm tool-example-programs
	$(if $(AGAINST),@scripts/build-release $(AGAINST) .tools/release-$(AGAINST))
	$(BIN)/wasm-cargo build --locked --profile wasm --package rouse-empty-filter
	scripts/test-in-docker benchmark $(TEST_TOOL) bench -- $(if $(AGAINST),--against .tools/release-$(AGAINST)) $(ARGS)

bench-kubernetes: tools build tool-kubectl tool-helm tool-example-programs tool-nginx tool-psql
	cargo build --locked --profile harness --package rouse-tests --bin bench
	@$(IN_CLUSTER) target/harness/bench $(or $(ARGS),kubernetes kubernetes-calls)

clean:
	rm -rf dist target
