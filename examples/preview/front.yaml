# The front end is nginx. Visitors reach it through Rouse's gateway, and it calls the API by name.
apiVersion: v1
kind: Service
metadata:
  name: front
  labels: { rouse/enabled: "true" }
  annotations: { rouse/idle: 10m }
spec:
  selector: { app: front }
  ports: [{ name: http, port: 80, targetPort: 8080 }]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: front
spec:
  selector: { matchLabels: { app: front } }
  template:
    metadata: { labels: { app: front } }
    spec:
      containers:
      - name: nginx
        image: nginx:1.29
        readinessProbe: { httpGet: { path: /, port: 8080 } }
        volumeMounts: [{ name: config, mountPath: /etc/nginx/nginx.conf, subPath: nginx.conf }]
      volumes: [{ name: config, configMap: { name: front } }]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: front
data:
  nginx.conf: |
    events {}
    http {
      server {
        listen 8080;
        location = / { return 200 "See /api/visits\n"; }
        location /api/ { proxy_pass http://api/; }
      }
    }
