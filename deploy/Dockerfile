# One image for every role: SuperLink, gateway, SuperNode and trainer.
# `fmfl deploy image` lays out the context and builds it. The base is any Debian with Python 3.11+.
ARG BASE=python:3.12-slim-bookworm
FROM ${BASE}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends nginx-light \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir uv
ENV PATH=/opt/venv/bin:$PATH VIRTUAL_ENV=/opt/venv

# From the largest and most stable layer to the smallest. The bytecode is compiled here because
# the containers cannot write it, and Flower starts a new interpreter for every message.
COPY torch.txt /opt/
RUN uv pip install --no-cache --compile-bytecode --requirement /opt/torch.txt
COPY requirements.txt /opt/
RUN uv pip install --no-cache --compile-bytecode --requirement /opt/requirements.txt

# Volumes take their mode from these folders. A silo runs as its administrator's own user,
# so that keys and data need not be readable by anyone else on its host.
RUN mkdir --mode=1777 /state /socket /gate \
    && printf '#!/opt/venv/bin/python\nfrom fmfl_flower.cli import main\nmain()\n' >/opt/venv/bin/fmfl \
    && chmod 755 /opt/venv/bin/fmfl
ENV PYTHONPATH=/opt/fmfl PYTHONUNBUFFERED=1 HOME=/tmp USER=fmfl HF_HUB_CACHE=/models \
    FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 \
    HF_HUB_DISABLE_TELEMETRY=1 HF_UPDATE_DOWNLOAD_COUNTS=0 \
    FLWR_SUPEREXEC_TASK_POLL_INTERVAL=0.25

COPY fmfl /opt/fmfl
RUN chmod -R a+rX /opt/fmfl && python -m compileall -q /opt/fmfl
USER 10001:10001
