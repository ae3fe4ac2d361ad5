# Targets: rouse (the coordinator), gateway (Envoy with the filter), all-in-one (`rouse run`) and
# demo (the demo platform). The context is the top of the repository.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG BASE_IMAGE=debian:bookworm-slim
ARG ENVOY_IMAGE=envoyproxy/envoy:v1.40.2

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
# A BUILD_IMAGE may bring its own /src/dist, made by `make build` elsewhere.
RUN [ -d dist ] || { rustup target add wasm32-unknown-unknown && make build; }

FROM ${ENVOY_IMAGE} AS envoy

FROM ${BASE_IMAGE} AS base
COPY deploy/docker/call-admin /usr/local/bin/
USER 65532:65532
WORKDIR /tmp

FROM base AS demo
COPY --from=build /src/dist/rouse-demo /usr/local/bin/
ENTRYPOINT ["rouse-demo"]

FROM base AS rouse
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/dist/rouse /usr/local/bin/
COPY --from=build /src/dist/rouse_filter.wasm /src/dist/rouse_filter_tunnels.wasm /src/dist/librouse_filter.so /usr/local/share/rouse/
ENTRYPOINT ["rouse"]

FROM rouse AS all-in-one
COPY --from=envoy /usr/local/bin/envoy /usr/local/bin/
# Docker's socket makes its user root in any case.
USER 0:0
ENV XDG_STATE_HOME=/tmp
# For a rouse.yaml, if one is mounted.
WORKDIR /etc/rouse
ENTRYPOINT ["rouse", "run"]
CMD ["--listen=0.0.0.0:8080", "--backend=docker://"]

FROM rouse AS gateway
COPY --from=envoy /usr/local/bin/envoy /usr/local/bin/
COPY deploy/docker/gateway /usr/local/bin/
ENTRYPOINT ["gateway"]
