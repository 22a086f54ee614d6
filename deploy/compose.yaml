# `make up` writes the tokens to .env beside this file, and starts it. See docs/deployment.md.
name: recurra

x-locked-down: &locked-down
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  logging: {options: {max-size: 10m, max-file: "3"}}

x-base-image: &base-image
  RECURRA_BASE_IMAGE: ${RECURRA_BASE_IMAGE:-python:3.11-slim-bookworm}

services:
  # Puts the starters in the store, and exits.
  starters:
    <<: *locked-down
    image: recurra-inference
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        <<: *base-image
        PIP_OPTIONS: ${RECURRA_PIP_OPTIONS:-}
    command: [models, copy, /opt/recurra/starters]
    volumes: ["models:/models"]
    healthcheck: {disable: true}
    restart: "no"

  inference:
    <<: *locked-down
    image: recurra-inference
    pull_policy: never
    command: >-
      serve --listen 0.0.0.0:50051 --http 0.0.0.0:8000 --metrics 0.0.0.0:9464
      ${RECURRA_SERVE_OPTIONS:-}
    environment:
      RECURRA_INFERENCE_TOKEN: ${RECURRA_INFERENCE_TOKEN:?run make up}
    volumes: ["models:/models:ro"]
    depends_on:
      starters: {condition: service_completed_successfully}
    deploy:
      replicas: ${RECURRA_REPLICAS:-2}

  trainer:
    <<: *locked-down
    image: recurra-trainer
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        <<: *base-image
        EXTRAS: cpu,s3,caption
        # PyTorch's default build brings gigabytes of CUDA.
        PIP_OPTIONS: ${RECURRA_PIP_OPTIONS:---extra-index-url https://download.pytorch.org/whl/cpu}
    command:
      [trainer, --listen, "0.0.0.0:50051", --metrics, "0.0.0.0:9464", --state, /state, --data, /data]
    environment:
      RECURRA_TRAINING_TOKEN: ${RECURRA_TRAINING_TOKEN:?run make up}
    volumes: ["models:/models", "jobs:/state", "${RECURRA_DATA:-data}:/data:ro"]
    depends_on:
      starters: {condition: service_completed_successfully}

  proxy:
    <<: *locked-down
    image: ${RECURRA_PROXY_IMAGE:-nginx:1.28-alpine}
    user: "65534:65534"
    entrypoint: [nginx, -e, stderr, -c, /etc/recurra/nginx.conf]
    command: []
    stop_signal: SIGTERM
    volumes: ["./nginx.conf:/etc/recurra/nginx.conf:ro"]
    ports:
      - 127.0.0.1:${RECURRA_PORT:-50051}:50051
      - 127.0.0.1:${RECURRA_HTTP_PORT:-8000}:8000
      - 127.0.0.1:${RECURRA_TRAINER_PORT:-50052}:50052
    healthcheck:
      test: kill -0 $$(cat /tmp/nginx.pid)
      interval: 2s
    depends_on:
      inference: {condition: service_healthy}
      trainer: {condition: service_healthy}

  # It holds both tokens and has no login, so it is published on loopback alone.
  console:
    <<: *locked-down
    image: recurra-inference
    pull_policy: never
    command: [console, --listen, "0.0.0.0:8080", --allow-anyone,
              --server, "grpc://proxy:50051", --trainer, "grpc://proxy:50052"]
    environment:
      RECURRA_INFERENCE_TOKEN: ${RECURRA_INFERENCE_TOKEN:?run make up}
      RECURRA_TRAINING_TOKEN: ${RECURRA_TRAINING_TOKEN:?run make up}
    ports: ["127.0.0.1:${RECURRA_CONSOLE_PORT:-8080}:8080"]
    healthcheck:
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/8080"]
      interval: 2s
    depends_on:
      proxy: {condition: service_healthy}

  prometheus:
    <<: *locked-down
    profiles: [metrics]
    image: ${RECURRA_PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro", "metrics:/prometheus"]
    ports: ["127.0.0.1:${RECURRA_PROMETHEUS_PORT:-9090}:9090"]

volumes:
  models:
  jobs:
  data:
  metrics:
