#!/usr/bin/env bash
# Usage: install.sh BUILT_PROGRAMS LIBTORCH PREFIX
# Puts the programs in PREFIX/bin, and libtorch in PREFIX/lib/gradhive, where the worker looks first.
set -euo pipefail
built=$1 libtorch=$2 prefix=${3/#\~\//$HOME/}
libs=$prefix/lib/gradhive

# Hard links where the file system allows: the libraries are several gigabytes.
place() {
    cp -al "$1" "$2" 2> /dev/null || { rm -rf "$2" && cp -a "$1" "$2"; }
}

mkdir -p "$prefix/bin" "$libs"
if [[ ! $libtorch/lib -ef $libs/torch/lib ]]; then
    rm -rf "$libs/torch" "$libs/nvidia"
    mkdir "$libs/torch"
    place "$(realpath "$libtorch/lib")" "$libs/torch/lib"
    # For Rust plugins to build against.
    place "$(realpath "$libtorch/include")" "$libs/torch/include"
    # PyTorch's wheel keeps the CUDA libraries in a package beside it.
    [[ ! -d $libtorch/../nvidia ]] || place "$(realpath "$libtorch/../nvidia")" "$libs/nvidia"
fi
install -m 755 "$built"/gradhive{,-master,-ps,-worker} "$prefix/bin"
echo "Installed gradhive in $prefix/bin"
[[ :$PATH: == *:$prefix/bin:* ]] || printf 'To run it by name: export PATH=%q:"$PATH"\n' "$prefix/bin"
