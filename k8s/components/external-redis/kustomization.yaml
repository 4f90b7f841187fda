# A Redis of your own. Put its URL in BONSAIQ_REDIS_URL, in deploy/secrets/private/redis.env.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      labelSelector: app.kubernetes.io/component=redis
    patch: |
      $patch: delete
      kind: Any
      metadata:
        name: any
  # Redis, Redis over TLS, and Sentinel. Add a `to` with your server's addresses to narrow it.
  - target: {kind: NetworkPolicy, name: bonsaiq-to-redis}
    patch: |
      - op: replace
        path: /spec/egress
        value:
          - ports: [{port: 6379}, {port: 6380}, {port: 26379}]
