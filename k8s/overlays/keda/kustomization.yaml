# Watched, and scaled on the depth of the queue.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: bonsaiq
resources:
  - ../../base
components:
  - ../../components/prometheus-operator
  - ../../components/keda
