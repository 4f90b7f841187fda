# deploy/secrets/make writes these files. A Secret's name ends in a hash, so a change restarts the pods that use it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
secretGenerator:
  - name: bonsaiq-redis
    envs: [private/redis.env]
  - name: bonsaiq-config
    files: [private/config.toml]
  - name: bonsaiq-metrics-key
    files: [private/metrics-key]
    options:
      disableNameSuffixHash: true  # Prometheus finds it by name
