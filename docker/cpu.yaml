# One machine, without a GPU.
name: convforge

services:
  server:
    extends: { file: parts.yaml, service: cpu }
    ports: ["127.0.0.1:${HTTP_PORT:-8000}:8000"]
    volumes: ["data:/data"]

volumes:
  data:
