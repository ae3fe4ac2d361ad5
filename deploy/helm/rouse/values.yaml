# Where labelled Services are. Each must exist, and empty means the release's own namespace.
namespaces: []
# The namespaces whose labels match this instead, like preview=true. They may come and go, so Rouse
# gets its rights in all of them, through a ClusterRole.
namespaceSelector: ""
# Every namespace instead, through a ClusterRole.
allNamespaces: false
# Another --backend. Rouse then gets no rights in the cluster, and the keys above are not read.
backend: ""

intercept:
  # Lets pods' calls to a Service wake it. Only this gives Rouse the right to write EndpointSlices.
  enabled: false
  # Each port of an intercepted Service takes one of these on the gateways: an even one if it states
  # HTTP or gRPC, and otherwise an odd one.
  ports: 20000-20999

# Each Service is at SERVICE.NAMESPACE.DOMAIN, and its `rouse/hosts` may claim only hosts beneath
# NAMESPACE.DOMAIN or one of `allowHosts`. An empty domain stands for `localhost`.
domain: ""
allowHosts: []

imagePullPolicy: ""
imagePullSecrets: []
# These four place all of Rouse's pods, except where a part below has the same key itself.
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""

coordinator:
  image: rouse
  replicas: 2
  # More flags for `rouse serve`, like --idle=5m.
  args: []
  resources:
    requests: { cpu: 250m, memory: 128Mi }
    limits: { memory: 512Mi }
  serviceAccountAnnotations: {}
  podLabels: {}
  podAnnotations: {}
  # By default, the pods prefer different nodes.
  topologySpreadConstraints: []
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []

gateway:
  # Rouse's own gateways. Turn them off if Istio or Envoy Gateway carries all the traffic.
  enabled: true
  image: rouse-gateway
  replicas: 2
  serviceType: ""
  serviceAnnotations: {}
  # PreferDualStack gives the Service an address in each of the cluster's IP families.
  ipFamilyPolicy: ""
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
  podLabels: {}
  podAnnotations: {}
  # By default, the pods prefer different nodes.
  topologySpreadConstraints: []
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []

# The Wasm filter, as Istio and Envoy Gateway load it.
filter:
  # The OCI image that `make package` writes, in a registry of yours.
  image: rouse-filter
  # The name of a Secret for that registry. Each namespace that gets an object below needs one.
  pullSecret: ""
  # More keys for the filter, like `hold: 10s`. Times are in whole seconds.
  keys: {}
clusterDomain: cluster.local

istio:
  enabled: false
  # The filter goes into every sidecar and gateway of the mesh, through its root namespace.
  rootNamespace: istio-system
  # Or it goes only into those of these namespaces. Calls from any other neither wake a Service nor
  # keep it awake.
  namespaces: []
  # The waypoints that get it too, each like { namespace: shop, name: waypoint }.
  waypoints: []

envoyGateway:
  enabled: false
  # The Gateways that get the filter. Each has to name the EnvoyProxy `rouse` of its namespace.
  gateways: [{ namespace: default, name: eg }]
  # Where Envoy Gateway runs its proxies.
  proxyNamespaces: [envoy-gateway-system]

valkey:
  # An outside Valkey, by its URL or by a Secret that has one under the key `url`. With neither,
  # the chart runs its own, with a password.
  url: ""
  urlSecret: ""
  image: valkey/valkey:9.1
  resources:
    requests: { cpu: 100m, memory: 64Mi }
    limits: { memory: 256Mi }
  podLabels: {}
  podAnnotations: {}

networkPolicy:
  enabled: true
  # The namespace that may reach the ports for metrics.
  monitoring: monitoring

# For the Prometheus Operator. Its Prometheus has to be in `networkPolicy.monitoring`.
serviceMonitor:
  enabled: false
  # The labels by which your Prometheus selects ServiceMonitors.
  labels: {}
  interval: ""
