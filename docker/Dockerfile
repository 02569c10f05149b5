# docker/build.sh builds this. BASE is a Debian or an Ubuntu, and SET is one of the two sets of scripts/setup.sh.
# The CUDA base has the toolkit, because SGLang compiles kernels as it starts.
ARG BASE=docker.io/nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE}

# Without libibverbs and its providers, NCCL between nodes falls back to TCP.
# The base decides the versions, and its archive drops old ones.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bubblewrap ca-certificates g++ ibverbs-providers libibverbs1 libnuma1 python3-dev python3-pip python3-venv tini \
    && rm -rf /var/lib/apt/lists/*

# The dependencies, and an editable install of empty packages. A change to the code leaves this layer cached.
# The optional sinks come too, since the image's user cannot install them. The lock pins them.
ARG SET=gpu
ENV MILES_VENV=/opt/venv
WORKDIR /opt/miles
COPY pyproject.toml setup.py ./
COPY requirements requirements
COPY scripts/setup.sh scripts/
# hadolint ignore=DL3013
RUN mkdir miles slime_bridge \
    && touch miles/__init__.py slime_bridge/__init__.py \
    && PIP_NO_CACHE_DIR=1 bash scripts/setup.sh "--${SET}" \
    && /opt/venv/bin/python -m pip install --no-cache-dir --constraint "requirements/${SET}.lock" tensorboard wandb

COPY . .
ENV PATH=/opt/venv/bin:${PATH}

# The folders are open to all, so that `docker run --user` works. Ubuntu has a user 1000 already.
RUN chmod -R a+rX . \
    && python -m compileall -q miles slime_bridge \
    && useradd --non-unique --uid 1000 --no-create-home miles \
    && install -d -m 1777 /work /home/miles /home/miles/.cache /home/miles/.cache/huggingface
USER 1000
WORKDIR /work

# tini passes signals to the driver, and reaps orphans.
ENTRYPOINT ["tini", "--", "bash", "/opt/miles/docker/entrypoint.sh"]
CMD ["quickstart"]
