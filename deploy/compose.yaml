# A server on every GPU, whose checkpoints outlive it:
#
#   LOSSD_TOKEN=... docker compose -f deploy/compose.yaml up --detach
#
# Add -f deploy/compose.cpu.yaml for a machine without one.
name: lossd

services:
  lossd:
    image: lossd
    build: ..
    pull_policy: build
    environment:
      LOSSD_TOKEN: ${LOSSD_TOKEN:?set it to the token that clients must send}
    ports:
      # A published port bypasses the host's firewall, so other machines are let in only on request.
      - ${LOSSD_PUBLISH:-127.0.0.1:50051}:50051
      - 127.0.0.1:9090:9090
    volumes:
      - data:/data
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # It exits when a GPU fails, since only a new process can use that again.
    restart: unless-stopped
    # For the open requests and the last checkpoint.
    stop_grace_period: 5m30s

volumes:
  data:
