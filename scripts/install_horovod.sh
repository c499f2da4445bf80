#!/usr/bin/env bash
# Puts a Python with Horovod in the folder $1. conda-forge's Horovod has no Gloo, so it is compiled
# from source, against the last PyTorch that it supports.
set -euo pipefail
folder=$1
[[ -e $folder/complete ]] && exit
micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
    python=3.10 'pytorch=2.0.*=cpu*' 'numpy<2' 'setuptools<70' 'cmake<4' pip wheel packaging
PATH=$folder/bin:$PATH MAKEFLAGS=-j$(nproc) HOROVOD_WITH_GLOO=1 HOROVOD_WITH_PYTORCH=1 HOROVOD_WITHOUT_MPI=1 \
    "$folder/bin/pip" install --quiet --no-build-isolation horovod==0.28.1
touch "$folder/complete"
