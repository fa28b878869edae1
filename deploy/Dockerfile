# One image for trainers and for Ray's nodes, since all need the same Feedline, Ray and Python.
# From the repository's root:  docker build -f deploy/Dockerfile -t feedline .

FROM rust:1.95-bookworm AS rust

FROM python:3.12-bookworm AS build
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
WORKDIR /source
COPY . .
RUN pip install --no-cache-dir "maturin>=1.9,<2" \
    && maturin build --locked --release --out /wheels

FROM python:3.12-slim-bookworm
# KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl "ray[default]==2.61.*" "torch==2.16.*" "torchvision==0.29.*" \
    && useradd --create-home --uid 1000 trainer
COPY deploy/train.py /opt/feedline/train.py
USER 1000
WORKDIR /home/trainer
CMD ["feedline", "--help"]
