apiVersion: 1
providers:
- name: Rouse
  type: file
  options: { path: /etc/grafana/dashboards }
