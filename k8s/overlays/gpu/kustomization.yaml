# Ternary Bonsai 2 27B, on workers of one NVIDIA card. Experimental: not yet run on a GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: bonsaiq
resources:
  - ../../base
components:
  - ../../components/bonsai-27b
  - ../../components/gpu
