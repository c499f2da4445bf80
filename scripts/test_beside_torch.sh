#!/usr/bin/env bash
# Usage: test_beside_torch.sh PYTHON VERSION FOLDER PACKAGE
# Installs PACKAGE, a wheel or a git URL, as a user would, in an environment in FOLDER that has
# torch VERSION, which may be "newest". Then it runs the package's tests there.
set -euo pipefail
python=$1 version=$2 venv=$3/torch-$2 package=$4
pip=("$venv/bin/pip" install --quiet --no-cache-dir)
torch_version() { "$venv/bin/python" -c 'from importlib.metadata import version; print(version("torch"))'; }

if [[ $version == newest && $package == *.whl ]]; then
    # First in a new environment, where the package must bring all that a built-in model needs.
    "$python" -m venv --clear "$venv"
    "${pip[@]}" "$package"
    env -i -C "$venv" bin/gradhive train "$PWD/examples/census.toml" --job-dir job
fi
"$python" -m venv "$venv"
"$venv/bin/pip" uninstall --quiet --yes gradhive 2> /dev/null
if [[ $version == newest ]]; then
    "${pip[@]}" --upgrade torch
else
    "${pip[@]}" "torch==$version"
fi
before=$(torch_version)
"${pip[@]}" "$package"
[[ $(torch_version) == "$before" ]] || { echo "error: installing gradhive changed torch" >&2; exit 1; }
"${pip[@]}" --constraint scripts/python-requirements.txt pandas pytest pytest-xdist safetensors
echo "Testing beside torch $(torch_version)"
"$venv/bin/pytest" -p no:cacheprovider -n 2 --dist worksteal \
    tests/python/test_{other_torch,contract,linear,package,bad_plugins}.py
