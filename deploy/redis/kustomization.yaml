apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: bonsaiq-redis
    files: [redis.conf, start]
    options:
      labels:
        app.kubernetes.io/component: redis
