# Scraping, alerts and dashboards, for a Prometheus Operator whose Prometheus runs in the namespace `monitoring`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - monitors.yaml
  - rules.yaml
  - ../../../deploy/grafana
