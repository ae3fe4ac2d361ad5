# The database is PostgreSQL. Its port states no HTTP, so its connections are carried as plain TCP.
apiVersion: v1
kind: Service
metadata:
  name: db
  labels: { rouse/enabled: "true" }
  annotations: { rouse/idle: 10m }
spec:
  selector: { app: db, rouse/intercept: "true" }
  ports: [{ name: postgres, port: 5432 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
spec:
  serviceName: db
  selector: { matchLabels: { app: db } }
  template:
    metadata: { labels: { app: db } }
    spec:
      containers:
      - name: postgres
        image: postgres:18
        env:
        - { name: POSTGRES_PASSWORD, valueFrom: { secretKeyRef: { name: db, key: password } } }
        # PostgreSQL accepts connections before it can serve them. Rouse cannot run this probe itself,
        # so a short period makes for a quick wake.
        readinessProbe: { exec: { command: [pg_isready, --host=127.0.0.1] }, periodSeconds: 1 }
        volumeMounts: [{ name: data, mountPath: /var/lib/postgresql }]
  volumeClaimTemplates:
  - metadata: { name: data }
    spec:
      accessModes: [ReadWriteOnce]
      resources: { requests: { storage: 1Gi } }
