# Scales the workers on the jobs and the prompt tokens that wait. It needs KEDA, and a Prometheus that scrapes the API.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - scaled-object.yaml
patches:
  # Otherwise each apply would undo the scaling.
  - target: {kind: StatefulSet, name: bonsaiq-worker}
    patch: |
      - {op: remove, path: /spec/replicas}
replacements:
  - source: {kind: ConfigMap, name: bonsaiq-worker, fieldPath: data.BONSAIQ_SLOTS}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.threshold]
