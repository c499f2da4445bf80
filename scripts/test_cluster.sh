#!/usr/bin/env bash
# Usage: test_cluster.sh BUILT_PROGRAMS LIBTORCH CACHE COMMAND...
# Starts a Kubernetes cluster that has no link to the outside, builds the images for it, runs COMMAND
# beside it, and removes it. Needs root, Debian and micromamba.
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
base=$cache/base-$release.tar
if [[ ! -e $base ]]; then
    mmdebstrap --quiet --variant=essential --include=ca-certificates,libstdc++6 --format=tar "$release" "$base.partial"
    mv "$base.partial" "$base"
fi

# Under /tmp, since the cluster has its own /run and /var/lib.
work=$(mktemp -d /tmp/gradhive-cluster-XXXXXX)
export KUBE_CLUSTER_DIR=$work/cluster
trap '"$scripts/kube-cluster" down; rm -rf --one-file-system "$work"' EXIT
buildah=(buildah --root "$work/images" --runroot "$work/run" --storage-driver vfs)
container=$("${buildah[@]}" from scratch)
"${buildah[@]}" add --quiet "$container" "$base" /
"${buildah[@]}" config --env PATH=/usr/local/bin:/usr/bin:/bin "$container"
"${buildah[@]}" commit --quiet --rm "$container" localhost/base:test
IMAGE=localhost/gradhive TAG=test BASE=localhost/base:test VARIANT=cpu \
    BUILDER="${buildah[*]} bud --quiet --isolation chroot --pull-never" "$scripts/build_images.sh" "$built" "$libtorch"

"$scripts/kube-cluster" up
for image in localhost/gradhive:test localhost/gradhive-worker:test; do
    "${buildah[@]}" push --quiet "$image" "docker-archive:$work/image.tar:$image"
    echo "$image: $(du -m "$work/image.tar" | cut -f1) MiB"
    "$scripts/kube-cluster" load "$work/image.tar"
    rm "$work/image.tar"
done
mkdir -m 755 "$work/volumes"
chmod 711 "$work"
"$scripts/kube-cluster" exec env GRADHIVE_TEST_IMAGE=localhost/gradhive:test GRADHIVE_TEST_WORKER_IMAGE=localhost/gradhive-worker:test \
    GRADHIVE_TEST_VOLUMES="$work/volumes" "$@"
