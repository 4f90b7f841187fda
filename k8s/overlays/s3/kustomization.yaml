# One prompt store for all workers, in a bucket of your own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: bonsaiq
resources:
  - ../../base
components:
  - ../../components/s3
