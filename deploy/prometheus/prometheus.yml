# For Compose, whose DNS gives an address for each replica. Alerts and dashboards rely on the two job names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: bonsaiq-api
    authorization:
      credentials_file: /run/secrets/metrics-key
    dns_sd_configs:
      - {names: [api], type: A, port: 8080}
  - job_name: bonsaiq-worker
    dns_sd_configs:
      - {names: [worker], type: A, port: 9100}
