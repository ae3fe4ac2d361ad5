# The targets are the names in compose.yaml. The alerts and the dashboard rely on the job names.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
- alerts.yaml

scrape_configs:
- job_name: rouse
  static_configs:
  - targets: [coordinator-a:7401, coordinator-b:7401]
- job_name: envoy
  metrics_path: /stats/prometheus
  static_configs:
  - targets: [envoy:9901]
