#!/usr/bin/env bash
# Usage: install_python.sh TORCH_PYTHON FOLDER REQUIREMENTS [WHEELS]
# Makes an environment for tests or benchmarks, with the wheel in WHEELS if that is given. It borrows
# the torch of TORCH_PYTHON, which is gigabytes.
set -euo pipefail
torch_python=$1 venv=$2 requirements=$3 wheels=${4:-}

if ! cmp -s "$requirements" "$venv/complete"; then
    "$torch_python" -m venv --clear "$venv"
    packages=$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')
    "$torch_python" -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])' > "$packages/torch.pth"
    "$venv/bin/pip" install --quiet -r "$requirements"
    cp "$requirements" "$venv/complete"
fi
[[ -z $wheels ]] || "$venv/bin/pip" install --quiet --no-deps --force-reinstall "$wheels"/gradhive-*.whl
