# Bonsai 2 27B, watched and scaled. Copy this file to choose other components; keda goes last.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: bonsaiq
resources:
  - ../../base
components:
  - ../../components/bonsai-27b
  - ../../components/prometheus-operator
  - ../../components/keda
