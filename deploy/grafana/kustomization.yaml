apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: bonsaiq-dashboards
    files:
      - bonsaiq-service.json=dashboards/service.json
      - bonsaiq-workers.json=dashboards/workers.json
      - bonsaiq-tenants.json=dashboards/tenants.json
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1"  # what the dashboard sidecar of Grafana's chart looks for
