apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: bonsaiq-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: bonsaiq-worker}
  minReplicaCount: 2  # one serves while the other is replaced
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A worker that leaves takes its prefix cache with it.
        scaleDown:
          stabilizationWindowSeconds: 900
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
        # A burst that ends before a model could load starts no worker.
        scaleUp:
          stabilizationWindowSeconds: 60
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # Every API replica reports the whole fleet, hence the max. Change the namespace if you move the fleet.
        query: >-
          sum(max by (model) (
          bonsaiq_num_requests_waiting{namespace="bonsaiq"} + bonsaiq_num_requests_running{namespace="bonsaiq"}
          ))
        threshold: "2"  # jobs for each worker; kustomization.yaml sets it to BONSAIQ_SLOTS
        ignoreNullValues: "false"  # no data is not an empty queue
    # The larger of the two wishes wins. One long prompt is one job, yet every further worker shortens it.
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(max by (model) (bonsaiq_prompt_tokens_waiting{namespace="bonsaiq"}))
        threshold: "4096"  # tokens for each worker: minutes of the 27B, which is longer than a worker takes to start
        ignoreNullValues: "false"
