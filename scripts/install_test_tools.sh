#!/usr/bin/env bash
# Puts what some tests compare with in the folder $1: a Python with test-requirements.txt,
# SeaweedFS, an S3 server, and Tansu, a Kafka broker. Tests whose tool is missing say that they are skipped.
set -uo pipefail
tools=$1
mkdir -p "$tools"

if [[ ! -e $tools/python ]]; then
    "${PYTHON:-python3}" -m venv "$tools/venv" &&
        "$tools/venv/bin/pip" install --quiet -r "$(dirname "$0")/test-requirements.txt" &&
        ln -s venv "$tools/python" ||
        echo "warning: pyarrow, scikit-learn and TensorFlow were not installed" >&2
fi

if [[ ! -e $tools/weed ]]; then
    if weed=$(command -v weed); then
        ln -sf "$weed" "$tools/weed"
    elif conda=$(command -v micromamba || command -v mamba || command -v conda); then
        "$conda" create --yes --quiet --prefix "$tools/seaweedfs" --channel conda-forge seaweedfs &&
            ln -sf seaweedfs/bin/weed "$tools/weed"
    fi
    [[ -e $tools/weed ]] || echo "warning: no S3 server; put SeaweedFS's weed, or micromamba, on PATH" >&2
fi

# Only its protocol matters to the tests, so it is built without optimization, which saves many minutes.
if [[ ! -e $tools/tansu/bin/tansu ]]; then
    env -u CARGO_TARGET_DIR CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_DEBUG=0 \
        cargo install --quiet tansu@0.6.0 --locked --features libsql,dynostore --root "$tools/tansu" ||
        echo "warning: no Kafka broker; \`cargo install tansu\` failed" >&2
fi
