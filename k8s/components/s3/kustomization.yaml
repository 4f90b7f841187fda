# One prompt store for all workers. Name your bucket below, and put its AWS_* variables in a Secret:
#   kubectl -n bonsaiq create secret generic bonsaiq-s3 --from-literal=AWS_REGION=eu-west-1 \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
# For a server of your own, add AWS_ENDPOINT_URL.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: bonsaiq-worker
    behavior: merge
    literals:
      - BONSAIQ_CACHE_STORE=s3://YOUR-BUCKET/bonsaiq
      - BONSAIQ_CACHE_STORE_SIZE=200GB
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: bonsaiq-worker
      spec:
        template:
          spec:
            containers:
              - name: worker
                envFrom:
                  - configMapRef: {name: bonsaiq-worker}
                  - secretRef: {name: bonsaiq-s3}
                env:
                  # With a secret of its own, each worker would find only what it wrote itself.
                  - name: BONSAIQ_CACHE_STORE_SECRET
                    valueFrom:
                      secretKeyRef: {optional: false}
  # AWS and its private endpoints, and the usual ports of SeaweedFS and MinIO, but not the node's metadata service.
  - target: {kind: NetworkPolicy, name: bonsaiq-worker}
    patch: |
      - op: add
        path: /spec/egress/-
        value:
          ports: [{port: 443}, {port: 8333}, {port: 9000}]
          to:
            - namespaceSelector: {}
            - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}
