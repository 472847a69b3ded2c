# What the stacks in this folder share. It is not a stack itself.
services:
  cpu: &convforge
    build:
      context: ..
      target: cpu
    env_file:
      - path: .env
        required: false
    init: true
    restart: unless-stopped
    stop_grace_period: 30s # for running jobs to save a checkpoint
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  gpu:
    <<: *convforge
    build:
      context: ..
      target: gpu
      args:
        CUDA: ${CUDA:-13}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  caddy:
    image: caddy:2-alpine
    command: [caddy, run, --config, /etc/caddy/Caddyfile]
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:2019/config/"]
      interval: 10s
