# PostgreSQL, S3, and any number of API processes and workers. Its two passwords come from .env in
# this folder. On a further machine, set JOIN_ADDRESS and start only workers, with --no-deps.
name: convforge-cluster

x-keys: &keys
  AWS_ACCESS_KEY_ID: convforge
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?put a long random value in docker/.env}

x-member: &member
  environment:
    <<: *keys
    AWS_ENDPOINT_URL: http://${JOIN_ADDRESS:-s3}:8333
    CONVFORGE_STORAGE_URL: s3://convforge
    CONVFORGE_DATABASE_URL: postgresql://convforge@${JOIN_ADDRESS:-postgres}:15432/convforge
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?put a long random value in docker/.env}
  volumes: [/data] # each replica's own, for scratch files and caches
  depends_on:
    postgres: { condition: service_healthy }
    s3: { condition: service_healthy }

x-worker: &worker
  <<: *member
  healthcheck:
    test: [CMD-SHELL, find /data/heartbeat -mmin -1 | grep -q .]
    interval: 10s
    start_period: 60s

services:
  proxy:
    extends: { file: parts.yaml, service: caddy }
    environment:
      SITE: ":8000"
    ports: ["127.0.0.1:${HTTP_PORT:-8000}:8000"]
    depends_on:
      server: { condition: service_healthy }

  server:
    <<: *member
    extends: { file: parts.yaml, service: cpu }
    command: [api, --host, 0.0.0.0]
    scale: ${SERVERS:-2}

  cpu-worker:
    <<: *worker
    extends: { file: parts.yaml, service: cpu }
    command: [worker, --type, cpu]
    scale: ${CPU_WORKERS:-1}

  gpu-worker:
    <<: *worker
    extends: { file: parts.yaml, service: gpu }
    command: [worker, --type, gpu] # one worker for each of the machine's GPUs
    profiles: [gpu]

  postgres:
    image: postgres:17
    command: [postgres, -c, max_connections=500]
    environment:
      POSTGRES_USER: convforge
      POSTGRES_PASSWORD: *password
      PGPORT: 15432 # clear of any PostgreSQL on the host
    ports: ["${LISTEN_ADDRESS:-127.0.0.1}:15432:15432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    shm_size: 256m
    restart: unless-stopped
    healthcheck:
      # Over TCP, since the image first runs a passing server on its socket alone.
      test: [CMD, pg_isready, -q, -h, 127.0.0.1, -U, convforge]
      interval: 5s
      start_period: 60s

  s3:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1 # its other parts ask for no password
      - -ip.bind=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0 # as many as the disk holds
      - -volume.preStopSeconds=1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *keys
    ports: ["${LISTEN_ADDRESS:-127.0.0.1}:8333:8333"]
    volumes: ["s3:/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 60s

volumes:
  postgres:
  s3:
