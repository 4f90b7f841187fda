apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: bonsaiq-api
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: api}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      relabelings:
        - {targetLabel: job, replacement: bonsaiq-api}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
      authorization:
        credentials: {name: bonsaiq-metrics-key, key: metrics-key}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: bonsaiq-worker
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {targetLabel: job, replacement: bonsaiq-worker}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
