# A Redis of your own. Put its URL in BONSAIQ_REDIS_URL, in deploy/secrets/private/redis.env.
# For a private CA or a client certificate, put the files in a Secret, and name them in the URL:
#   kubectl -n bonsaiq create secret generic bonsaiq-redis-tls --from-file=ca.pem
#   rediss://:PASSWORD@HOST:6378?ssl_ca_certs=/etc/redis-tls/ca.pem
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
  # Any port, since each provider picks its own, in or outside the cluster, but not the node's metadata service.
  # Name your server's address and port here to narrow it.
  - target: {kind: NetworkPolicy, name: bonsaiq-to-redis}
    patch: |
      - op: replace
        path: /spec/egress
        value:
          - ports: [{protocol: TCP}]
            to:
              - namespaceSelector: {}
              - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}
              - ipBlock: {cidr: "::/0", except: ["fe80::/10", "fd00:ec2::/32", "fd20:ce::254/128"]}
  - target:
      kind: Deployment|StatefulSet
      labelSelector: app.kubernetes.io/component in (api, worker)
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value:
          name: redis-tls
          secret: {secretName: bonsaiq-redis-tls, optional: true}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: redis-tls, mountPath: /etc/redis-tls, readOnly: true}
