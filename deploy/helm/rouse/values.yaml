# Where labelled Services are. Empty means the release's own namespace.
namespaces: []
# Every namespace instead, through a ClusterRole.
allNamespaces: false
# Another --backend. Rouse then gets no rights in the cluster, and the two keys above are not read.
backend: ""

# Each Service is at SERVICE.NAMESPACE.DOMAIN, and its `rouse/hosts` may claim only hosts beneath
# NAMESPACE.DOMAIN or one of `allowHosts`. An empty domain stands for `localhost`.
domain: ""
allowHosts: []

imagePullPolicy: ""
imagePullSecrets: []

coordinator:
  image: rouse
  replicas: 2
  # More flags for `rouse serve`, like --idle=5m.
  args: []
  resources:
    requests: { cpu: 250m, memory: 128Mi }
    limits: { memory: 512Mi }

gateway:
  image: rouse-gateway
  replicas: 2
  serviceType: ""
  # wasm, or native, which is faster.
  filter: wasm
  # How many proxies stand in front, such as an Ingress controller. With 0, the forwarding headers
  # that clients send are removed.
  trustedHops: 0
  # A gateway that is told to end serves for 5 s more than this.
  maxHoldSeconds: 60
  # Envoy's heap. Keep the memory limit above it.
  maxMemory: 1GiB
  # More flags for `rouse envoy-config`, like --waiting-page.
  args: []
  resources:
    requests: { cpu: 500m, memory: 256Mi }
    limits: { memory: 1536Mi }

valkey:
  # An outside Valkey, by its URL or by a Secret that has one under the key `url`. With neither,
  # the chart runs its own, with a password.
  url: ""
  urlSecret: ""
  image: valkey/valkey:9.1
  resources:
    requests: { cpu: 100m, memory: 64Mi }
    limits: { memory: 256Mi }

networkPolicy:
  enabled: true
  # The namespace that may reach the ports for metrics.
  monitoring: monitoring
