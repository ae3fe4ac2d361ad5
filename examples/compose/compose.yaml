# docker compose up --build --detach, and then visit http://app.localhost:8080/
services:
  rouse:
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
      target: all-in-one
      args: [BUILD_IMAGE, BASE_IMAGE, ENVOY_IMAGE]
    command: [--listen=0.0.0.0:8080, "--backend=docker://${COMPOSE_PROJECT_NAME}"]
    ports: ["127.0.0.1:${GATEWAY_PORT:-8080}:8080"]
    volumes: [/var/run/docker.sock:/var/run/docker.sock]
    restart: unless-stopped

  app:
    image: ${PYTHON_IMAGE:-python:3.13-slim}
    command: [python3, /app.py]
    volumes: [./app.py:/app.py:ro]
    stop_signal: SIGINT
    expose: [8000]
    labels:
      rouse.enabled: "true"
      rouse.hosts: app.localhost
      rouse.needs: db
      rouse.idle: ${IDLE:-1m}

  db:
    image: ${VALKEY_IMAGE:-valkey/valkey:9.1}
    command: [valkey-server, --dir, /data, --appendonly, "yes", --protected-mode, "no"]
    volumes: [data:/data]
    expose: [6379]
    healthcheck: { test: [CMD, valkey-cli, -e, ping] }
    labels:
      rouse.enabled: "true"
      rouse.hosts: ""
      rouse.idle: ${IDLE:-1m}

volumes:
  data:
