# Workers of an embedding model, beside the chat model's. It goes after all other components.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - embedder.yaml
configMapGenerator:
  # Any flag of the worker can go here as BONSAIQ_<FLAG>.
  - name: bonsaiq-embedder
    literals:
      - BONSAIQ_MODEL=sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41
      - BONSAIQ_NAME=all-MiniLM-L6-v2
patches:
  # What a worker may reach, who may reach it, and its scraping.
  - target: {kind: NetworkPolicy, name: bonsaiq-to-redis}
    patch: |
      - {op: add, path: /spec/podSelector/matchExpressions/0/values/-, value: embedder}
  - target: {kind: NetworkPolicy, name: bonsaiq-worker}
    patch: |
      - op: replace
        path: /spec/podSelector
        value:
          matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [worker, embedder]}]
  - target: {kind: PodMonitor, name: bonsaiq-worker}
    patch: |
      - op: replace
        path: /spec/selector
        value:
          matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [worker, embedder]}]
  # Texts that wait for vectors must not start chat workers. The name is BONSAIQ_NAME above.
  - target: {kind: ScaledObject, name: bonsaiq-worker}
    patch: |
      - op: replace
        path: /spec/triggers/0/metadata/query
        value: >-
          sum(max by (model) (
          bonsaiq_num_requests_waiting{namespace="bonsaiq", model!="all-MiniLM-L6-v2"}
          + bonsaiq_num_requests_running{namespace="bonsaiq", model!="all-MiniLM-L6-v2"}
          ))
      - op: replace
        path: /spec/triggers/1/metadata/query
        value: sum(max by (model) (bonsaiq_prompt_tokens_waiting{namespace="bonsaiq", model!="all-MiniLM-L6-v2"}))
replacements:
  - source: {kind: Deployment, name: bonsaiq-api, fieldPath: spec.template.spec.containers.0.image}
    targets:
      - select: {kind: Deployment, name: bonsaiq-embedder}
        fieldPaths: [spec.template.spec.initContainers.0.image, spec.template.spec.containers.0.image]
