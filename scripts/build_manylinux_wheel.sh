#!/usr/bin/env bash
# Usage: build_manylinux_wheel.sh PYTHON FOLDER WHEELS
# Builds a wheel in WHEELS that runs on any Linux with glibc 2.28 or later. The compilers come from
# conda-forge, and are kept in FOLDER with the build. Rust is the oldest that Cargo.toml allows,
# so this build also shows that the version there is true.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 folder=$2 wheels=$3
cpu=$(uname -m)
platform=linux-${cpu/x86_64/64}
rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
tools=$folder/tools-$rust

if [[ ! -x $tools/auditwheel/bin/auditwheel ]]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "error: a manylinux wheel needs micromamba, mamba or conda on PATH;" \
            "\`make wheel\` builds one for machines like this one without them" >&2
        exit 1
    }
    rm -rf "$tools"
    # GCC 11 and later call more functions that the platform's libstdc++ lacks.
    "$conda" create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge \
        "rust=$rust" "gxx_impl_$platform=10" "sysroot_$platform=2.28"
    # This file would make every program look for its libraries among the tools.
    rm "$tools"/lib/gcc/*/*/specs
    "$python" -m venv "$tools/auditwheel"
    "$tools/auditwheel/bin/pip" install --quiet auditwheel patchelf
fi

compilers=$tools/bin/$cpu-conda-linux-gnu
export PATH=$tools/bin:$tools/auditwheel/bin:$PATH CARGO_TARGET_DIR=$folder/target
export CC=$compilers-gcc CXX=$compilers-g++ AR=$compilers-ar
export "CARGO_TARGET_${cpu^^}_UNKNOWN_LINUX_GNU_LINKER=$CC"
cp -u scripts/manylinux.h "$folder"
export CXXFLAGS="-include manylinux.h" CPLUS_INCLUDE_PATH=$folder

rm -rf "$folder/untagged" "$wheels"
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$folder/untagged" .
# This fails if a program needs anything that the platform lacks.
auditwheel repair --only-plat --plat "manylinux_2_28_$cpu" --wheel-dir "$wheels" "$folder"/untagged/*.whl
