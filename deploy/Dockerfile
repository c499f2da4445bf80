# Images from programs that are already built. `make image` gathers them, and builds with this file.
#
#   master   the command, the master and the server: no libtorch
#   worker   those, the worker, and the libtorch in lib/, which is for the CPU or for CUDA
#
# The base needs a glibc and a libstdc++ as new as those of the machine that built the programs.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS master
# For S3 over HTTPS.
RUN test -e /etc/ssl/certs/ca-certificates.crt || { \
        apt-get update && apt-get install -y --no-install-recommends ca-certificates && \
        rm -rf /var/lib/apt/lists; }
COPY bin/gradhive bin/gradhive-master bin/gradhive-ps /usr/local/bin/
# Shows a base that is too old now, and not in a pod.
RUN gradhive-master --version
USER 65532:65532
# That number has no name in /etc/passwd, and PyTorch asks for one.
ENV USER=gradhive
CMD ["gradhive", "--help"]

FROM master AS worker
COPY lib/ /usr/local/lib/gradhive/
COPY bin/gradhive-worker /usr/local/bin/
RUN gradhive-worker --version
