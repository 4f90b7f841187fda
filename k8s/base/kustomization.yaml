# Run deploy/secrets/make once before this is applied.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: bonsaiq
labels:
  - pairs:
      app.kubernetes.io/name: bonsaiq
    includeTemplates: true
resources:
  - namespace.yaml
  - api.yaml
  - worker.yaml
  - redis.yaml
  - network.yaml
  - ../../deploy/redis
  - ../../deploy/secrets
configMapGenerator:
  # Any flag of the worker can go here as BONSAIQ_<FLAG>.
  - name: bonsaiq-worker
    literals:
      - BONSAIQ_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct@a10cc1512eabd3dde888204e902eca88bddb4951
      - BONSAIQ_SLOTS=2
images:
  - name: bonsaiq
    newName: bonsaiq  # where you pushed the image of deploy/Dockerfile
    newTag: 0.1.0
