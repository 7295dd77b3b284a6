# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu  -t troupe:cpu  .
#   docker build -f deploy/Dockerfile --target cuda -t troupe:cuda .

# Debian or Ubuntu, with a C library no older than BUILDER's.
ARG BASE=docker.io/library/debian:bookworm-slim
# Rust 1.91 or later, and a C compiler.
ARG BUILDER=docker.io/library/rust:1-bookworm

FROM ${BUILDER} AS build
WORKDIR /src
COPY . .
# Services find each other by address, so they need no MPI.
RUN --mount=type=cache,target=/cache \
    CARGO_HOME=/cache/cargo cargo install --locked --no-default-features --path . --target-dir /cache/target --root /out

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home troupe \
    && install -d -o troupe -g troupe /runs
# What your environments need, as in "gymnasium[mujoco] ale-py".
ARG PACKAGES=gymnasium
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir ${PACKAGES}
ENV PATH=/opt/venv/bin:$PATH
# The key that marks runs as this user's must outlive the container, as they do.
ENV XDG_STATE_HOME=/runs/.state
WORKDIR /runs
EXPOSE 50051 9090
# tini reaps the processes that a crashed environment leaves.
ENTRYPOINT ["tini", "--", "troupe"]
CMD ["--help"]

# The container runtime brings the driver. troupe finds the two libraries in Python's wheels.
FROM python AS cuda
# For a CUDA 12 driver: "nvidia-cublas-cu12 nvidia-cuda-nvrtc-cu12".
ARG CUDA_PACKAGES="nvidia-cublas==13.0.* nvidia-cuda-nvrtc==13.0.*"
RUN pip install --no-cache-dir ${CUDA_PACKAGES}
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build /out/bin/troupe /usr/local/bin/
USER 10001:10001

FROM python AS cpu
COPY --from=build /out/bin/troupe /usr/local/bin/
USER 10001:10001
