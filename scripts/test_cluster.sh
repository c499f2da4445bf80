#!/usr/bin/env bash
# Usage: test_cluster.sh BUILT_PROGRAMS LIBTORCH CACHE COMMAND...
# Starts a Kubernetes cluster that has no link to the outside, builds the images for it, runs COMMAND
# beside it, and removes it. Needs root, Debian and micromamba.
# With WHEELS and PYTHON_ENV set, it also gets a spare node and an image with the wheel in WHEELS.
set -euo pipefail
built=$1 libtorch=$2 cache=$3
shift 3
scripts=$(dirname "$(realpath "$0")")
export KUBE_CLUSTER_TOOLS=$cache/kubernetes
"$scripts/kube-cluster" install
if ! command -v buildah > /dev/null || ! command -v mmdebstrap > /dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends buildah mmdebstrap
fi

# There may be no registry, so the base is made from this machine's own release of Debian.
release=$(. /etc/os-release && echo "$VERSION_CODENAME")

# Under /tmp, since the cluster has its own /run and /var/lib.
work=$(mktemp -d /tmp/gradhive-cluster-XXXXXX)
export KUBE_CLUSTER_DIR=$work/cluster
trap '"$scripts/kube-cluster" down; rm -rf --one-file-system "$work"' EXIT
buildah=(buildah --root "$work/images" --runroot "$work/run" --storage-driver vfs)

# from_debian NAME PACKAGES: prints the name of a new container that has them.
from_debian() {
    local archive=$cache/$1-$release.tar container
    if [[ ! -e $archive ]]; then
        mmdebstrap --quiet --variant=essential --include="$2" --format=tar "$release" "$archive.partial" >&2 &&
            mv "$archive.partial" "$archive" || return
    fi
    container=$("${buildah[@]}" from scratch) &&
        "${buildah[@]}" add --quiet "$container" "$archive" / >&2 &&
        "${buildah[@]}" config --env PATH=/usr/local/bin:/usr/bin:/bin "$container" && echo "$container"
}

container=$(from_debian base ca-certificates,libstdc++6)
"${buildah[@]}" commit --quiet --rm "$container" localhost/base:test
IMAGE=localhost/gradhive TAG=test BASE=localhost/base:test VARIANT=cpu \
    BUILDER="${buildah[*]} bud --quiet --isolation chroot --pull-never" "$scripts/build_images.sh" "$built" "$libtorch"
images=(localhost/gradhive:test localhost/gradhive-worker:test)

if [[ ${WHEELS:-} ]]; then
    container=$(from_debian python ca-certificates,libstdc++6,python3-pip)
    # The wheel's libraries are mounted from this machine, so its Python must be of Debian's version.
    "${buildah[@]}" run --isolation chroot --volume "$(realpath "$WHEELS"):/wheels:ro" "$container" sh -ec '
        pip install --quiet --no-index --no-deps --break-system-packages --root-user-action ignore /wheels/*.whl
        printf "/packages-0\n/packages-1\n" > "$(echo /usr/local/lib/python3*/dist-packages)/mounted.pth"'
    "${buildah[@]}" commit --quiet --rm "$container" localhost/gradhive-python:test
    images+=(localhost/gradhive-python:test)
    export GRADHIVE_TEST_PYTHON_IMAGE=localhost/gradhive-python:test
    export GRADHIVE_TEST_PYTHON_PACKAGES=$(echo "$PYTHON_ENV"/lib/python3*/site-packages):$(dirname "$libtorch")
fi

"$scripts/kube-cluster" up
[[ -z ${WHEELS:-} ]] || "$scripts/kube-cluster" add-node
for image in "${images[@]}"; do
    "${buildah[@]}" push --quiet "$image" "docker-archive:$work/image.tar:$image"
    echo "$image: $(du -m "$work/image.tar" | cut -f1) MiB"
    "$scripts/kube-cluster" load "$work/image.tar"
    rm "$work/image.tar"
done
mkdir -m 755 "$work/volumes"
chmod 711 "$work"
"$scripts/kube-cluster" exec env GRADHIVE_TEST_IMAGE=localhost/gradhive:test GRADHIVE_TEST_WORKER_IMAGE=localhost/gradhive-worker:test \
    GRADHIVE_TEST_VOLUMES="$work/volumes" "$@"
