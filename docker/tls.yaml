# Adds HTTPS to any stack: name this file after the stack's, and set DOMAIN in .env.
services:
  tls:
    extends: { file: parts.yaml, service: caddy }
    environment:
      SITE: https://${DOMAIN:?put the public host name in docker/.env}
    ports: ["80:80", "443:443"]
    volumes: ["certificates:/data"]
    depends_on:
      server: { condition: service_healthy }

volumes:
  certificates:
