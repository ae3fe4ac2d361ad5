# Rouse in front of the demo platform. docs/deploy.md lists the variables.
name: rouse

x-build: &build
  context: .
  dockerfile: deploy/docker/Dockerfile
  # The Dockerfile has their defaults.
  args: [BUILD_IMAGE, BASE_IMAGE, ENVOY_IMAGE]

x-service: &service
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-health: &health
  interval: 2s
  timeout: 30s
  retries: 15

x-coordinator: &coordinator
  <<: *service
  build: { <<: *build, target: rouse }
  command:
  - serve
  - --backend=http://platform:7500
  - --valkey=valkey://valkey:6379
  - --listen=0.0.0.0:7400
  - --admin-listen=0.0.0.0:7401
  # Above --drain-timeout.
  stop_grace_period: 30s
  healthcheck: { <<: *health, test: [CMD, call-admin, GET, "7401", /readyz] }
  depends_on:
    platform: { condition: service_healthy }
    valkey: { condition: service_healthy }

services:
  envoy:
    <<: *service
    build: { <<: *build, target: gateway }
    command:
    - --listen=0.0.0.0:8080
    - --admin=0.0.0.0:9901
    - --coordinator=coordinator-a:7400
    - --coordinator=coordinator-b:7400
    - --access-log=/dev/stdout
    ports:
    - 127.0.0.1:${GATEWAY_PORT:-8080}:8080
    - 127.0.0.1:${ENVOY_ADMIN_PORT:-9901}:9901
    healthcheck: { <<: *health, test: [CMD, call-admin, GET, "9901", /ready] }
    depends_on:
      coordinator-a: { condition: service_healthy }
      coordinator-b: { condition: service_healthy }

  coordinator-a:
    <<: *coordinator
    environment: { ROUSE_NODE_ID: coordinator-a }
    ports: ["127.0.0.1:${STATUS_A_PORT:-7401}:7401"]

  coordinator-b:
    <<: *coordinator
    environment: { ROUSE_NODE_ID: coordinator-b }
    ports: ["127.0.0.1:${STATUS_B_PORT:-7403}:7401"]

  valkey:
    <<: *service
    image: ${VALKEY_IMAGE:-valkey/valkey:9.1}
    user: 65532:65532
    # Leases last seconds, so nothing is saved.
    entrypoint: [valkey-server, --save, "", --protected-mode, "no"]
    healthcheck: { <<: *health, test: [CMD, valkey-cli, -e, ping] }

  platform:
    <<: *service
    build: { <<: *build, target: demo }
    command:
    - platform
    - --listen=0.0.0.0:7500
    - --slow-wake-time=10s
    ports: ["127.0.0.1:${PLATFORM_PORT:-7500}:7500"]
    healthcheck: { <<: *health, test: [CMD, call-admin, GET, "7500", /resumes] }

  prometheus:
    profiles: [monitoring]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    command: [--config.file=/etc/rouse/prometheus.yaml, --storage.tsdb.path=/prometheus]
    volumes: [./deploy/prometheus:/etc/rouse:ro]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]

  grafana:
    profiles: [monitoring]
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rouse.json
    volumes:
    - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
    - ./deploy/grafana/rouse.json:/etc/grafana/dashboards/rouse.json:ro
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    depends_on: [prometheus]
