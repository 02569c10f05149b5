#!/usr/bin/env bash
# GLM-4.7-Flash on two nodes of 8 GPUs. Start scripts/node.sh on both, then run this on one of them,
# with the same RAY_AUTH_TOKEN. Arguments override the recipe.
#
#   scripts/glm-4.7-flash.sh cluster.address=10.0.0.1:6379
exec bash "$(dirname "${BASH_SOURCE[0]}")/train.sh" glm-4.7-flash "$@"
