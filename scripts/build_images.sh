#!/usr/bin/env bash
# Usage: build_images.sh BUILT_PROGRAMS LIBTORCH
# Builds $IMAGE:$TAG and $IMAGE-worker:$TAG from deploy/Dockerfile, on $BASE, for $VARIANT (cpu or
# cuda), with the command in $BUILDER.
set -euo pipefail
built=$1 libtorch=$(realpath "$2")
dockerfile=$(dirname "$0")/../deploy/Dockerfile
read -ra builder <<< "$BUILDER"
command -v "${builder[0]}" > /dev/null || { echo "error: ${builder[0]} is missing; set BUILDER, as in BUILDER='podman build'" >&2; exit 2; }

# Beside the programs, so that libtorch can be linked rather than copied.
context=$(mktemp -d -p "$built")
trap 'rm -rf "$context"' EXIT
case $VARIANT in
cuda)
    [[ -e $libtorch/lib/libtorch_cuda.so ]] || { echo "error: $libtorch has no CUDA; set LIBTORCH to one that has" >&2; exit 2; }
    "$(dirname "$0")/install.sh" "$built" "$libtorch" "$context/all" > /dev/null
    mv "$context/all/lib/gradhive" "$context/lib"
    rm -r "$context/all"
    ;;
cpu)
    # Only the libraries that the worker loads, in one folder, where it looks first.
    mkdir -p "$context/lib/torch/lib"
    ldd "$built/gradhive-worker" | awk '$3 ~ /^\// { print $1, $3 }' | while read -r name path; do
        case $(realpath "$path") in
        "$libtorch"/* | "$(dirname "$libtorch")"/nvidia/*) cp -L "$path" "$context/lib/torch/lib/$name" ;;
        esac
    done
    ;;
*) echo "error: VARIANT is $VARIANT; give cpu or cuda" >&2 && exit 2 ;;
esac
mkdir "$context/bin"
for program in gradhive gradhive-master gradhive-ps gradhive-worker; do
    strip -o "$context/bin/$program" "$built/$program"
done
chmod -R a+rX "$context"

"${builder[@]}" -f "$dockerfile" --build-arg "BASE=$BASE" --target master -t "$IMAGE:$TAG" "$context"
"${builder[@]}" -f "$dockerfile" --build-arg "BASE=$BASE" --target worker -t "$IMAGE-worker:$TAG" "$context"
echo "Built $IMAGE:$TAG and $IMAGE-worker:$TAG"
