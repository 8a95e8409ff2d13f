# A whole federation on one host: the SuperLink, its gateway and three silos.
# `fmfl deploy demo` makes the keys and data in ./federation, starts this, and runs the job.
#
# The services are those of a real deployment, from deploy/. Each silo has a network of its own
# that leads to the gateway and nowhere else, and volumes of its own.
x-operator: &operator deploy/operator.yml
x-silo: &silo deploy/silo.yml
x-models: &models
  {type: bind, source: "${FMFL_FOLDER:-./federation}/models", target: /models, read_only: true}
x-tls: &tls
  {type: bind, source: "${FMFL_FOLDER:-./federation}/tls", target: /tls, read_only: true}
# The trainers share this host's cores, and find the model already downloaded.
x-environment: &environment {OMP_NUM_THREADS: "${FMFL_THREADS:-1}", HF_HUB_OFFLINE: 1}

services:
  superlink:
    extends: {file: *operator, service: superlink}
    environment: *environment
    volumes:
      - *tls
      - *models
      - {type: bind, source: "${FMFL_FOLDER:-./federation}/keys", target: /keys, read_only: true}
      - {type: bind, source: "${FMFL_FOLDER:-./federation}/settings", target: /settings, read_only: true}
      - {type: bind, source: "${FMFL_FOLDER:-./federation}/data", target: /data, read_only: true}
      - {type: bind, source: "${FMFL_FOLDER:-./federation}/runs", target: /runs}

  gateway:
    extends: {file: *operator, service: gateway}
    networks: [silo-1, silo-2, silo-3]
    volumes: [*tls]

  node-1:
    extends: {file: *silo, service: node}
    networks: [silo-1]
    volumes:
      - socket-1:/socket:ro
      - {type: bind, source: "${FMFL_FOLDER:-./federation}/bundles/silo-1/link", target: /link, read_only: true}

  trainer-1:
    extends: {file: *silo, service: trainer}
    environment: *environment
    network_mode: none
    volumes:
      - *models
      - socket-1:/socket
      - state-1:/state
      - {type: bind, source: "${FMFL_FOLDER:-./federation}/bundles/silo-1/settings", target: /settings, read_only: true}
      - {type: bind, source: "${FMFL_FOLDER:-./federation}/bundles/silo-1/data", target: /data, read_only: true}

  node-2:
    extends: {file: *silo, service: node}
    networks: [silo-2]
    volumes:
      - socket-2:/socket:ro
      - {type: bind, source: "${FMFL_FOLDER:-./federation}/bundles/silo-2/link", target: /link, read_only: true}

  trainer-2:
    extends: {file: *silo, service: trainer}
    environment: *environment
    network_mode: none
    volumes:
      - *models
      - socket-2:/socket
      - state-2:/state
      - {type: bind, source: "${FMFL_FOLDER:-./federation}/bundles/silo-2/settings", target: /settings, read_only: true}
      - {type: bind, source: "${FMFL_FOLDER:-./federation}/bundles/silo-2/data", target: /data, read_only: true}

  node-3:
    extends: {file: *silo, service: node}
    networks: [silo-3]
    volumes:
      - socket-3:/socket:ro
      - {type: bind, source: "${FMFL_FOLDER:-./federation}/bundles/silo-3/link", target: /link, read_only: true}

  trainer-3:
    extends: {file: *silo, service: trainer}
    environment: *environment
    network_mode: none
    volumes:
      - *models
      - socket-3:/socket
      - state-3:/state
      - {type: bind, source: "${FMFL_FOLDER:-./federation}/bundles/silo-3/settings", target: /settings, read_only: true}
      - {type: bind, source: "${FMFL_FOLDER:-./federation}/bundles/silo-3/data", target: /data, read_only: true}

networks:
  public:
  link: {internal: true}
  silo-1: {internal: true}
  silo-2: {internal: true}
  silo-3: {internal: true}

volumes:
  link:
  gate:
  socket-1:
  socket-2:
  socket-3:
  state-1:
  state-2:
  state-3:
