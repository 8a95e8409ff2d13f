# The operator's side. `fmfl deploy create` copies this into the federation's folder.
x-container: &container
  image: ${FMFL_IMAGE:-fmfl-flower:latest}
  pull_policy: never
  user: ${FMFL_USER:-10001:10001}
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp:exec]  # torch compiles its GPU kernels there
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  logging: {driver: local}  # rotates

services:
  # It publishes no port: its control API is reached by `docker compose exec` alone.
  superlink:
    <<: *container
    command: [python, -m, fmfl_flower.deploy.link]
    environment:
      FMFL_HOME: /keys
      FLWR_HOME: /state/flower
      # Passed on from .env, if they are set.
      HF_HUB_OFFLINE:
      HF_HUB_DISABLE_XET:
      HF_TOKEN:
      OMP_NUM_THREADS:
    networks: [link]
    volumes:
      - link:/state
      - gate:/gate
      - {type: bind, source: ./tls, target: /tls, read_only: true}
      - {type: bind, source: ./keys, target: /keys, read_only: true}
      - {type: bind, source: ./settings, target: /settings, read_only: true}
      - {type: bind, source: ./data, target: /data, read_only: true}
      - {type: bind, source: ./models, target: /models}
      - {type: bind, source: ./runs, target: /runs}

  gateway:
    <<: *container
    command: [nginx, -e, stderr, -c, /opt/fmfl/gateway.conf]
    ports: ["${FMFL_LISTEN:-127.0.0.1:8443}:8443"]
    networks: [link, public]
    sysctls: {net.ipv4.ip_forward: 0}
    volumes:
      - gate:/gate:ro
      - {type: bind, source: ./tls, target: /tls, read_only: true}

networks:
  link:
  public:

volumes:
  link:
  gate:
