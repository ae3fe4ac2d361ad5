apiVersion: apps/v1
kind: Deployment
metadata:
  name: rouse-coordinator
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: rouse-coordinator }
  template:
    metadata:
      labels: { app.kubernetes.io/name: rouse-coordinator }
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
          matchLabels: { app.kubernetes.io/name: rouse-coordinator }
      # Above --drain-timeout.
      terminationGracePeriodSeconds: 35
      containers:
      - name: coordinator
        image: rouse
        args:
        - serve
        - --backend=http://platform:7500
        - --valkey=valkey://:$(VALKEY_PASSWORD)@rouse-valkey:6379
        - --listen=0.0.0.0:7400
        - --admin-listen=0.0.0.0:7401
        - --drain-timeout=25s
        - --log-format=json
        - --dual-stack
        env:
        - name: VALKEY_PASSWORD
          valueFrom:
            secretKeyRef: { name: rouse-valkey, key: token }
        ports:
        - { name: grpc, containerPort: 7400 }
        - { name: admin, containerPort: 7401 }
        readinessProbe:
          httpGet: { path: /readyz, port: admin }
          periodSeconds: 2
        livenessProbe:
          httpGet: { path: /healthz, port: admin }
        resources:
          requests: { cpu: 250m, memory: 128Mi }
          limits: { memory: 512Mi }
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: { drop: [ALL] }
---
# Headless, so that Envoy sees each replica and checks its health itself.
apiVersion: v1
kind: Service
metadata:
  name: rouse-coordinator
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: rouse-coordinator }
  ports:
  - { name: grpc, port: 7400, targetPort: grpc }
  - { name: admin, port: 7401, targetPort: admin }
---
# This address stays the same, so gateways reach a replica while DNS still lists only old ones.
apiVersion: v1
kind: Service
metadata:
  name: rouse-coordinator-any
spec:
  selector: { app.kubernetes.io/name: rouse-coordinator }
  ports: [{ name: grpc, port: 7400, targetPort: grpc }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rouse-coordinator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: rouse-coordinator }
