# Substrate's own policy admits only its own pods to ateapi. Policies add up.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rouse-to-ateapi
spec:
  podSelector:
    matchLabels: { app: ate-api-server }
  policyTypes: [Ingress]
  ingress:
  - ports: [{ port: 443 }]
    from:
    - podSelector:
        matchLabels: { app.kubernetes.io/name: rouse-coordinator }
