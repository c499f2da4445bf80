#!/usr/bin/env bash
# Usage: test_beside_torch.sh PYTHON VERSION FOLDER WHEELS
# Installs the wheel in WHEELS as a user would, in an environment in FOLDER that has torch VERSION,
# and runs the package's tests there. With "newest" the environment starts with no torch.
set -euo pipefail
python=$1 version=$2 venv=$3/torch-$2 wheels=$4
pip=("$venv/bin/pip" install --quiet --no-cache-dir)
torch_version() { "$venv/bin/python" -c 'from importlib.metadata import version; print(version("torch"))'; }

"$python" -m venv "$venv"
"$venv/bin/pip" uninstall --quiet --yes gradhive 2> /dev/null
if [[ $version == newest ]]; then
    "${pip[@]}" --upgrade --upgrade-strategy eager "$wheels"/gradhive-*.whl
else
    "${pip[@]}" "torch==$version"
    "${pip[@]}" "$wheels"/gradhive-*.whl
    [[ $(torch_version) == "$version" ]] || { echo "error: installing gradhive changed torch" >&2; exit 1; }
fi
"${pip[@]}" --constraint scripts/python-requirements.txt pandas pytest pytest-xdist safetensors
echo "Testing beside torch $(torch_version)"
"$venv/bin/pytest" -p no:cacheprovider -n 2 --dist worksteal \
    tests/python/test_{other_torch,contract,linear,package,bad_plugins}.py
