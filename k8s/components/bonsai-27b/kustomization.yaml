# Ternary Bonsai 2 27B, with its vision tower. The memory limit is the total that this prints plus 0.25 GiB, rounded up:
#   bonsaiq inspect prism-ml/Ternary-Bonsai-2-27B-gguf:PQ2_0 --slots 2 --ctx-size 32768 --checkpoints 16 --threads 8
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: bonsaiq-worker
    behavior: merge
    literals:
      - BONSAIQ_MODEL=prism-ml/Ternary-Bonsai-2-27B-gguf@b072e1d3b35a0a630cece372c2127528e0994386:PQ2_0
      - BONSAIQ_NAME=bonsai-27b
      - BONSAIQ_SLOTS=2
      - BONSAIQ_CTX_SIZE=32768
      - BONSAIQ_CHECKPOINTS=16
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: bonsaiq-worker
      spec:
        template:
          spec:
            terminationGracePeriodSeconds: 3600
            containers:
              - name: worker
                resources:
                  requests: {cpu: "8", memory: 18Gi}
                  limits: {cpu: "8", memory: 18Gi}
