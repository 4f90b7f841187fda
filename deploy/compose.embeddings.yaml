# An embedding model beside the chat model, behind the same API:
#   docker compose --file deploy/compose.yaml --file deploy/compose.embeddings.yaml up --build --detach

x-model: &model ${EMBEDDING_MODEL:-sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41}

services:
  pull-embedder:
    extends: {file: compose.yaml, service: pull}
    environment:
      BONSAIQ_MODEL: *model

  embedder:
    extends: {file: compose.yaml, service: worker}
    environment:
      BONSAIQ_MODEL: *model
    networks:
      queue: {aliases: [worker]}  # the name under which Prometheus finds workers
    depends_on:
      pull-embedder: {condition: service_completed_successfully}
    deploy:
      replicas: ${EMBEDDERS:-1}
      resources:
        limits: {cpus: "${EMBEDDER_CPUS:-2}", memory: "${EMBEDDER_MEMORY:-1g}"}
