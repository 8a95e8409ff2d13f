# One silo. `fmfl deploy add` copies this into the silo's bundle, where `./silo up` starts it.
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
  # It runs whatever code the operator submits, so it gets no data, settings or signing key.
  node:
    <<: *container
    command:
      - python
      - -m
      - fmfl_flower.deploy.node
      - --superlink=${FMFL_ADDRESS:-gateway:8443}
      - --root-certificates=/link/ca.crt
      - --auth-supernode-private-key=/link/node.key
    environment:
      # Each message starts a new interpreter, which has no use for a pool of threads.
      OPENBLAS_NUM_THREADS: 1
      FMFL_ADDRESS: ${FMFL_ADDRESS:-gateway:8443}
    volumes:
      - socket:/socket:ro
      - {type: bind, source: ./link, target: /link, read_only: true}

  # It listens on no port, only on the socket that it shares with the node.
  trainer:
    <<: *container
    command: [python, -m, fmfl_flower.deploy.trainer]
    environment:
      # Passed on from .env, if they are set.
      HF_HUB_OFFLINE:
      HF_HUB_DISABLE_XET:
      HF_TOKEN:
      OMP_NUM_THREADS:
    volumes:
      - socket:/socket
      - state:/state
      - {type: bind, source: ./settings, target: /settings, read_only: true}
      - {type: bind, source: "${FMFL_DATA:-./data}", target: /data, read_only: true}
      - {type: bind, source: ./models, target: /models}

volumes:
  socket:
  state:
