#!/usr/bin/env bash
# Builds the image miles:cuda or miles:cpu. Further arguments go to `docker build`. DOCKER=podman uses that instead.
#
#   docker/build.sh cuda
#   docker/build.sh cpu --build-arg BASE=ubuntu:24.04
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

case ${1-} in
    cuda) options=() ;;
    cpu) options=(--build-arg SET=cpu --build-arg BASE=docker.io/library/debian:12-slim) ;;
    *) echo "usage: docker/build.sh cuda|cpu [options of docker build]" >&2; exit 2 ;;
esac
exec "${DOCKER:-docker}" build --file "$root/docker/Dockerfile" --tag "miles:$1" "${options[@]}" "${@:2}" "$root"
