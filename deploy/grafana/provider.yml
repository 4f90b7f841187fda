apiVersion: 1
providers:
  - name: bonsaiq
    folder: bonsaiq
    type: file
    options:
      path: /etc/grafana/dashboards
