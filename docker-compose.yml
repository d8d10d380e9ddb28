# PostgreSQL, the API and a Ray cluster. See docs/deployment.md.
name: stabgap

x-image: &image
  build: .
  init: true
  restart: unless-stopped

x-database: &database
  STABGAP_DATABASE_URL: postgresql://stabgap:${STABGAP_DB_PASSWORD:?set it in .env}@postgres:5432/stabgap
  STABGAP_SQL_URL: postgresql://stabgap_reader:${STABGAP_SQL_PASSWORD:?set it in .env}@postgres:5432/stabgap

x-ray: &ray
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in .env}
  RAY_USAGE_STATS_ENABLED: "0"

x-ray-health: &ray-health
  test: [CMD, ray, health-check, --address=ray-head:6379]
  interval: 30s
  timeout: 20s
  start_period: 60s

# Workers get no database credentials.
x-worker: &worker
  <<: *image
  command:
    - ray
    - start
    - --block
    - --address=ray-head:6379
    - --object-store-memory=104857600
  environment:
    <<: *ray
    STABGAP_CACHE: /srv/cache/stabgap
    HF_HOME: /srv/cache/huggingface
    TORCH_HOME: /srv/cache/torch
  shm_size: 256m
  volumes:
    - artifacts:/srv/artifacts
    - cache:/srv/cache
    - ${STABGAP_DATA:-./data}:/srv/data
  depends_on:
    ray-head: { condition: service_healthy }
  healthcheck: *ray-health

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: stabgap
      POSTGRES_PASSWORD: ${STABGAP_DB_PASSWORD:?set it in .env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=stabgap]
      interval: 5s
      start_period: 30s

  migrate:
    <<: *image
    restart: "no"
    command: [stabgap, db, upgrade]
    environment: *database
    depends_on:
      postgres: { condition: service_healthy }

  api:
    <<: *image
    command: [stabgap, serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: [*database, *ray]
      STABGAP_TOKEN: ${STABGAP_TOKEN:?set it in .env}
      STABGAP_READ_TOKEN: ${STABGAP_READ_TOKEN:-}
      STABGAP_RAY_ADDRESS: ray-head:6379
      STABGAP_ARTIFACTS: /srv/artifacts
      STABGAP_DATA_ROOT: /srv/data
    ports:
      - ${STABGAP_LISTEN:-127.0.0.1:8000}:8000
    shm_size: 256m
    stop_grace_period: 30s
    volumes:
      - artifacts:/srv/artifacts
    depends_on:
      migrate: { condition: service_completed_successfully }
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz')
      interval: 10s
      start_period: 30s

  ray-head:
    <<: *image
    command:
      - ray
      - start
      - --block
      - --head
      - --port=6379
      - --num-cpus=0
      - --num-gpus=0
      - --include-dashboard=false
      - --object-store-memory=104857600
    environment: *ray
    shm_size: 256m
    healthcheck: *ray-health

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

volumes:
  artifacts:
  cache:
  database:
