# Only the gateway's client port is open to all. A coordinator wakes actors, and
# tells its callers where actors run.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rouse-gateway
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: rouse-gateway }
  policyTypes: [Ingress]
  ingress:
  - ports: [{ port: 8080 }]
  - ports: [{ port: 9901 }]
    from:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rouse-coordinator
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: rouse-coordinator }
  policyTypes: [Ingress]
  ingress:
  - ports: [{ port: 7400 }]
    from:
    - podSelector:
        matchLabels: { app.kubernetes.io/name: rouse-gateway }
  - ports: [{ port: 7401 }]
    from:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rouse-valkey
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: rouse-valkey }
  policyTypes: [Ingress]
  ingress:
  - ports: [{ port: 6379 }]
    from:
    - podSelector:
        matchLabels: { app.kubernetes.io/name: rouse-coordinator }
