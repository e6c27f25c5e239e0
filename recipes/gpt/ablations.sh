#!/usr/bin/env bash
# GPT on GLUE without the auxiliary loss, and without pre-training.
# Usage: ablations.sh DATA OUT [MODEL], as for glue.sh. DATA is GLUE's download.
set -euo pipefail
for variant in no-auxiliary no-pretraining; do
    VARIANT=$variant "$(dirname "$0")/glue.sh" "$@"
done
