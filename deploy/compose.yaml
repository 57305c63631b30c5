# Copy .env.example to .env, fill it in, and run `docker compose up --build --wait`. See docs/deployment.md.
name: chatplate

# A name with no value is taken from .env, if it is there.
x-settings: &settings
  CHATPLATE_DATABASE_URL: postgresql://chatplate:${POSTGRES_PASSWORD:?Set it in .env}@postgres:5432/chatplate
  CHATPLATE_BROKER_URL: redis://:${REDIS_PASSWORD:?Set it in .env}@redis:6379/0
  CHATPLATE_BOT_MODE:
  CHATPLATE_BOT_OPERATOR:
  CHATPLATE_BOT_DAILY_CAP:
  CHATPLATE_BOT_OWNER_CAP:
  CHATPLATE_PUBLIC_URL:
  CHATPLATE_SCAN:
  CHATPLATE_SCAN_HOURS:
  CHATPLATE_VISIBILITY_HOURS:
  CHATPLATE_HUB_TIMEOUT:
  CHATPLATE_JOB_TIME_LIMIT:
  CHATPLATE_LOG_FORMAT:
  CHATPLATE_PROBE_HOST: 0.0.0.0
  HF_ENDPOINT:

x-confined: &confined
  restart: unless-stopped
  init: true  # reaps what a killed job leaves behind
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}  # which rotates its files

x-slim: &slim
  <<: *confined
  build: {context: .., dockerfile: deploy/Dockerfile.web}
  tmpfs: [/tmp, "/data:uid=10001,gid=10001"]
  depends_on: &migrated
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-probe-times: &probe-times
  interval: 10s
  timeout: 5s
  start_period: 2m

x-probe: &probe
  <<: *probe-times
  test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:9100/healthz')"]

services:
  postgres:
    <<: *confined
    image: postgres:17-bookworm
    user: postgres
    environment:
      POSTGRES_USER: chatplate
      POSTGRES_DB: chatplate
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in .env}
    volumes: ["store:/var/lib/postgresql/data"]
    tmpfs: [/tmp, "/var/run/postgresql:mode=1777"]
    shm_size: 256mb
    healthcheck:
      <<: *probe-times
      # Over TCP: while it makes a new database, the image runs a server that listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=chatplate]

  # It saves nothing: the tables are the record, and a periodic task sends again what it loses.
  redis:
    <<: *confined
    image: redis:7-bookworm
    user: redis
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?Set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?Set it in .env}
    healthcheck:
      <<: *probe-times
      test: [CMD, redis-cli, -e, -p, "6379", ping]

  migrate:
    <<: *slim
    command: [migrate]
    restart: "no"
    environment: *settings
    depends_on:
      postgres: {condition: service_healthy}

  web:
    <<: *slim
    command: [serve, --no-workers, --no-token, --host=0.0.0.0, --port=8000, "--processes=${WEB_PROCESSES:-2}"]
    environment:
      <<: *settings
      CHATPLATE_HF_READ_TOKEN:
      CHATPLATE_WEBHOOK_SECRET:
      CHATPLATE_PROXIES:
      CHATPLATE_RATE_LIMIT:
    ports: ["${WEB_ADDRESS:-127.0.0.1:8000}:8000"]
    healthcheck:
      <<: *probe-times
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/readyz')"]

  gpu-worker:
    <<: *confined
    build: {context: .., dockerfile: deploy/Dockerfile.worker}
    command: [worker, --queue=gpu, --probe-port=9100]
    environment:
      <<: *settings
      CHATPLATE_HF_READ_TOKEN:
      CHATPLATE_DISK_BUDGET:
      CHATPLATE_MEMORY_LIMIT:
    volumes: ["weights:/data"]
    tmpfs: [/tmp]
    depends_on: *migrated
    healthcheck: *probe
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  hub-worker:
    <<: *slim
    command: [worker, --queue=hub, --probe-port=9100]
    environment:
      <<: *settings
      HF_TOKEN: ${HF_WRITE_TOKEN:-}  # here alone: this worker runs no model
    healthcheck: *probe

  scheduler:
    <<: *slim
    command: [scheduler, --probe-port=9100]
    environment:
      <<: *settings
      CHATPLATE_HF_READ_TOKEN:
    healthcheck: *probe

volumes:
  store:
  weights:
