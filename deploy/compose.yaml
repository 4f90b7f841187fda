# deploy/secrets/make && docker compose --file deploy/compose.yaml up --build --detach
# The API is then at 127.0.0.1:8080, Grafana at 127.0.0.1:3000 and Prometheus at 127.0.0.1:9090.
name: bonsaiq

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-bonsaiq: &bonsaiq
  <<: *confined
  build: {context: .., dockerfile: deploy/Dockerfile}
  read_only: true
  tmpfs: [/tmp]

x-model: &model ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct@a10cc1512eabd3dde888204e902eca88bddb4951}

services:
  bonsaiq-redis:
    <<: *confined
    image: redis:7.4-bookworm
    user: "999:999"
    read_only: true
    command: [sh, /etc/redis/start]
    env_file: secrets/private/redis.env
    volumes:
      - ./redis:/etc/redis:ro
      - redis:/data
    networks: [queue]
    mem_limit: 1g
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]

  api:
    <<: *bonsaiq
    command: [api, --host=0.0.0.0, --config=/run/secrets/config.toml, --drain-timeout=600]
    env_file: secrets/private/redis.env
    secrets: [config.toml]
    ports: ["127.0.0.1:8080:8080"]
    networks: [queue, default]
    depends_on: [bonsaiq-redis]
    stop_grace_period: 630s

  pull:
    <<: *bonsaiq
    restart: "no"
    command: [pull]
    environment:
      BONSAIQ_MODEL: *model
      HF_ENDPOINT:
      HF_TOKEN:
    volumes: ["models:/models"]

  worker:
    <<: *bonsaiq
    command: [worker, --metrics-host=0.0.0.0, --metrics-port=9100, --drain-timeout=120, --data-dir=/data]
    env_file: secrets/private/redis.env
    environment:
      BONSAIQ_MODEL: *model
      HF_HUB_OFFLINE: "1"
    volumes: ["models:/models:ro", "prompts:/data"]
    networks: [queue]
    depends_on:
      bonsaiq-redis: {condition: service_started}
      pull: {condition: service_completed_successfully}
    deploy:
      replicas: ${WORKERS:-2}
      resources:
        # A worker takes its threads and its memory plan from these.
        limits: {cpus: "${WORKER_CPUS:-2}", memory: "${WORKER_MEMORY:-3g}"}
    stop_grace_period: 30m

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    secrets: [metrics-key]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    networks: [queue, default]

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-password
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/service.json
    secrets: [grafana-password]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/bonsaiq.yml:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

networks:
  default:
  queue: {internal: true}

volumes:
  redis:
  models:
  prompts:
  prometheus:
  grafana:

secrets:
  config.toml: {file: secrets/private/config.toml}
  metrics-key: {file: secrets/private/metrics-key}
  grafana-password: {file: secrets/private/grafana-password}
