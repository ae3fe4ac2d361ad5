apiVersion: apps/v1
kind: Deployment
metadata:
  name: rouse-gateway
spec:
  template:
    metadata:
      # The atenet-router Service selects this label, and the workers' NetworkPolicy admits it.
      labels: { app: atenet-router }
    spec:
      # Workers accept only this identity.
      serviceAccountName: atenet-router
      containers:
      - name: envoy
        args:
        # It admits nobody. Put the router's own --ingress-allowed-spiffe-ids in its place.
        - --tls-client-uri=spiffe://nobody.invalid/
        - --tls-client-ca=/run/identity/pod-ca.pem
        - --tls-cert=/run/identity/server.pem
        - --upstream-ca=/run/identity/pod-ca.pem
        - --upstream-cert=/run/identity/client.pem
        - --substrate-api=v1
        - --preset=substrate
        - --listen=0.0.0.0:8443
        - --connect-listen=0.0.0.0:8444
        - --admin=127.0.0.1:9900
        - --metrics-listen=0.0.0.0:9902
        - --coordinator=rouse-coordinator:7400
        - --max-hold=60s
        - --max-memory=1GiB
        - --access-log=/dev/stdout
        - --coordinator=rouse-coordinator-any:7400
        - --dual-stack
        ports:
        - { $patch: replace }
        - { name: https, containerPort: 8443 }
        - { name: connect-tls, containerPort: 8444 }
        - { name: envoy-metrics, containerPort: 9902 }
        readinessProbe:
          httpGet: { path: /ready, port: envoy-metrics }
        livenessProbe:
          httpGet: { path: "/stats/prometheus?filter=^server.uptime$", port: envoy-metrics }
        volumeMounts:
        - { name: identity, mountPath: /run/identity, readOnly: true }
      volumes:
      - name: identity
        projected:
          sources:
          - podCertificate:
              signerName: podidentity.podcert.ate.dev/identity
              keyType: ECDSAP256
              credentialBundlePath: client.pem
          - clusterTrustBundle:
              signerName: podidentity.podcert.ate.dev/identity
              labelSelector:
                matchLabels: { podcert.ate.dev/canarying: live }
              path: pod-ca.pem
          - podCertificate:
              signerName: servicedns.podcert.ate.dev/identity
              keyType: ECDSAP256
              credentialBundlePath: server.pem
