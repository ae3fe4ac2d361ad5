# Laid over compose.yaml, so that a lookup of a killed container's name stays off the host's DNS.
services:
  envoy: { dns: [127.0.0.1] }
