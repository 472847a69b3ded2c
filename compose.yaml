# `docker compose up`: one machine, without a GPU. docs/deploy.md describes the other stacks.
name: convforge

include:
  - docker/cpu.yaml
