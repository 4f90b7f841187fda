# A chat model and an embedding model behind one API.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: bonsaiq
resources:
  - ../../base
components:
  - ../../components/embeddings
