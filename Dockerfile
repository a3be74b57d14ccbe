# NVIDIA's image brings torch, Triton, NCCL, apex and transformer-engine. Any base with Python 3.11 and pip works too:
#   docker build -t mpt --build-arg BASE=python:3.12 .
ARG BASE=nvcr.io/nvidia/pytorch:26.04-py3
FROM ${BASE}

# More for pip to install, such as "torch==2.13.0" on a base that has no torch, or "wandb".
ARG PACKAGES=""

# NVIDIA's image pins every package that it has, which would forbid the versions that mpt needs.
# requirements.py keeps its torch.
ENV PIP_CONSTRAINT=""

# The dependencies come first, so that a change to the source keeps their layer.
COPY pyproject.toml tools/cluster/requirements.py /opt/mpt/
RUN python /opt/mpt/requirements.py /opt/mpt/pyproject.toml > /opt/mpt/requirements.txt \
    && python -m pip install --no-cache-dir -r /opt/mpt/requirements.txt ${PACKAGES}

COPY . /opt/mpt
RUN python -m pip install --no-cache-dir --no-deps /opt/mpt && mpt --help

WORKDIR /workspace
CMD ["mpt", "--help"]
