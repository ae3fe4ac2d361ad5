apiVersion: apps/v1
kind: Deployment
metadata:
  name: rouse-gateway
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: rouse-gateway }
  template:
    metadata:
      labels: { app.kubernetes.io/name: rouse-gateway }
    spec:
      automountServiceAccountToken: false
      # Otherwise each Service named rouse-* would add ROUSE_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: { app.kubernetes.io/name: rouse-gateway }
      # Above the sleep in preStop.
      terminationGracePeriodSeconds: 75
      containers:
      - name: envoy
        image: rouse-gateway
        # These go to `rouse envoy-config`.
        args:
        - --listen=0.0.0.0:8080
        - --admin=127.0.0.1:9900
        - --coordinator=rouse-coordinator:7400
        - --max-hold=60s
        - --max-memory=1GiB
        - --access-log=/dev/stdout
        - --metrics-listen=0.0.0.0:9901
        - --coordinator=rouse-coordinator-any:7400
        - --dual-stack
        ports:
        - { name: http, containerPort: 8080 }
        # This port serves only /ready and /stats/prometheus of the admin interface.
        - { name: admin, containerPort: 9901 }
        # The thread that answers these stalls for seconds when thousands of addresses are new.
        readinessProbe:
          httpGet: { path: /ready, port: admin }
          timeoutSeconds: 30
          periodSeconds: 2
        # Not /ready, which fails on purpose during the drain.
        livenessProbe:
          httpGet: { path: "/stats/prometheus?filter=^server.uptime$", port: admin }
          timeoutSeconds: 30
          initialDelaySeconds: 10
        # Envoy exits at once on SIGTERM, so held requests get --max-hold to finish before it.
        lifecycle:
          preStop:
            exec:
              command: [bash, -c, "call-admin POST 9900 /healthcheck/fail; sleep 65"]
        resources:
          requests: { cpu: 500m, memory: 256Mi }
          # Above --max-memory, which counts only Envoy's heap.
          limits: { memory: 1536Mi }
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: { drop: [ALL] }
        # For the files through which Envoy follows rotating certificates.
        volumeMounts:
        - { name: tmp, mountPath: /tmp }
      volumes:
      - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: rouse-gateway
spec:
  selector: { app.kubernetes.io/name: rouse-gateway }
  ports:
  - { name: http, port: 80, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rouse-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: rouse-gateway }
