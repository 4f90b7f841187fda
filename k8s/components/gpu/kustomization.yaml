# One NVIDIA card for each worker. Experimental: not yet run on a GPU. It goes after the component that names the model.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: bonsaiq-worker
    behavior: merge
    literals:
      - BONSAIQ_DEVICE=cuda
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: bonsaiq-worker
      spec:
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: bonsaiq-gpu
                # Weights and KV are on the card. The host holds one tensor at a time, the logits and the samplers.
                resources:
                  requests: {cpu: "4", memory: 6Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "4", memory: 6Gi, nvidia.com/gpu: "1"}
images:
  - name: bonsaiq-gpu
    newName: bonsaiq  # where you pushed the image of deploy/Dockerfile.gpu
    newTag: 0.1.0-gpu
