# The image for NVIDIA GPUs. For one without CUDA, set both to debian:12-slim or to ubuntu:24.04.
ARG BUILD_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu24.04
ARG RUNTIME_IMAGE=nvidia/cuda:13.0.2-base-ubuntu24.04

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        ca-certificates python3-venv
COPY requirements/conda* requirements/
COPY scripts/conda.py scripts/lib.sh scripts/setup scripts/
RUN scripts/setup build

COPY . .
# ON and not AUTO, so that an nvcc of the wrong version fails the build.
RUN --mount=type=cache,target=/ccache \
    if command -v nvcc; then cuda=ON; else cuda=OFF; fi \
    && CCACHE_DIR=/ccache CMAKE_FLAGS=-DLOSSD_CUDA=$cuda scripts/bundle /out \
    && if [ $cuda = ON ]; then \
        cp /usr/local/cuda/lib64/libcublasLt.so.13 /out/lib/ \
        && echo 'So is libcublasLt.so.13.' >>/out/licences/cuda.txt; fi \
    && rm -r build


FROM ${RUNTIME_IMAGE}
LABEL org.opencontainers.image.title="lossd" \
      org.opencontainers.image.description="Losses, embeddings and their gradients, over gRPC" \
      org.opencontainers.image.licenses="Apache-2.0"

RUN groupadd --gid 10001 lossd \
    && useradd --uid 10001 --gid 10001 --home-dir /data --shell /usr/sbin/nologin lossd \
    && install -d -o 10001 -g 10001 /data
# For lossctl --tls.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/ /opt/lossd/
COPY LICENSE /opt/lossd/
RUN ln -s /opt/lossd/bin/* /usr/local/bin/

# In numbers, which Kubernetes needs to tell that it is not root.
USER 10001:10001
WORKDIR /data
# Fails the build if a library is missing.
RUN lossd --version && lossctl --version

# So that checkpoints outlive the container, even if nobody names a volume.
VOLUME /data
EXPOSE 50051 9090
# The plain port answers whatever the token and TLS are, and bash can ask it without curl.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["bash", "-c", \
    "exec 3<>/dev/tcp/127.0.0.1/9090 && printf 'GET /readyz HTTP/1.0\\r\\n\\r\\n' >&3 && grep -x ready <&3"]
# Not in CMD, which a user's flags would replace. Where a flag is repeated, the last one counts.
ENTRYPOINT ["lossd", "--listen=0.0.0.0:50051", "--http_listen=0.0.0.0:9090", "--data_dir=/data"]
