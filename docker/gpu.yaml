# One machine and all its GPUs. It keeps the data of cpu.yaml.
name: convforge

services:
  server:
    extends: { file: parts.yaml, service: gpu }
    image: convforge-gpu # or the CPU image, once built under the default name, would be reused
    pull_policy: build
    ports: ["127.0.0.1:${HTTP_PORT:-8000}:8000"]
    volumes: ["data:/data"]

volumes:
  data:
