# The API is woken by the front end's calls. It makes its table as it starts, so it needs the database
# to be up first.
apiVersion: v1
kind: Service
metadata:
  name: api
  labels: { rouse/enabled: "true" }
  annotations: { rouse/idle: 10m, rouse/needs: db }
spec:
  selector: { app: api, rouse/intercept: "true" }
  # The name says that the port speaks HTTP, so each request is held and balanced by itself.
  ports: [{ name: http, port: 80, targetPort: 8000 }]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
spec:
  selector: { matchLabels: { app: api } }
  template:
    metadata: { labels: { app: api } }
    spec:
      containers:
      - name: api
        image: registry.example.com/preview-api:1
        env:
        - { name: PGHOST, value: db }
        - { name: PGUSER, value: postgres }
        - { name: PGPASSWORD, valueFrom: { secretKeyRef: { name: db, key: password } } }
        readinessProbe: { httpGet: { path: /healthz, port: 8000 } }
