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
        - --upstream-ca=/run/identity/worker-ca.pem
        - --upstream-cert=/run/identity/client.pem
        - --substrate-api=2026-08
        - --preset=substrate
        - --listen=0.0.0.0:8080
        - --admin=127.0.0.1:9900
        - --coordinator=rouse-coordinator:7400
        - --max-hold=60s
        - --max-memory=1GiB
        - --access-log=/dev/stdout
        - --metrics-listen=0.0.0.0:9901
        - --coordinator=rouse-coordinator-any:7400
        - --dual-stack
        - --connect-listen=0.0.0.0:8081
        ports:
        - { name: connect, containerPort: 8081 }
        volumeMounts:
        - { name: identity, mountPath: /run/identity, readOnly: true }
      # A generated config has TLS on all its listeners or on none,
      # so the Service's ports with TLS have an Envoy of their own.
      - name: envoy-tls
        image: rouse-gateway
        args:
        - --upstream-ca=/run/identity/worker-ca.pem
        - --upstream-cert=/run/identity/client.pem
        - --substrate-api=2026-08
        - --preset=substrate
        - --listen=0.0.0.0:8443
        - --admin=127.0.0.1:9903
        - --coordinator=rouse-coordinator:7400
        - --max-hold=60s
        - --max-memory=1GiB
        - --access-log=/dev/stdout
        - --tls-cert=/run/identity/server.pem
        - --sds-dir=/tmp/tls-sds
        - --metrics-listen=0.0.0.0:9902
        - --coordinator=rouse-coordinator-any:7400
        - --dual-stack
        - --connect-listen=0.0.0.0:8444
        ports:
        - { name: https, containerPort: 8443 }
        - { name: connect-tls, containerPort: 8444 }
        - { name: admin-tls, containerPort: 9902 }
        readinessProbe:
          httpGet: { path: /ready, port: admin-tls }
          timeoutSeconds: 30
          periodSeconds: 2
        livenessProbe:
          httpGet: { path: "/stats/prometheus?filter=^server.uptime$", port: admin-tls }
          timeoutSeconds: 30
          initialDelaySeconds: 10
        lifecycle:
          preStop:
            exec:
              command: [bash, -c, "call-admin POST 9903 /healthcheck/fail; sleep 65"]
        resources:
          requests: { cpu: 500m, memory: 256Mi }
          limits: { memory: 1536Mi }
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: { drop: [ALL] }
        volumeMounts:
        - { name: identity, mountPath: /run/identity, readOnly: true }
        - { name: tmp, mountPath: /tmp }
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
              path: worker-ca.pem
          - podCertificate:
              signerName: servicedns.podcert.ate.dev/identity
              keyType: ECDSAP256
              credentialBundlePath: server.pem
