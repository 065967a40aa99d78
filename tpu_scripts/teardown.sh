#!/usr/bin/env bash
# Delete the TPU that launch.sh made for a run. The run stays, as of its last checkpoint.
#
#   tpu_scripts/teardown.sh gs://BUCKET/RUN --zone ZONE... [--project PROJECT] [--dry-run]
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
source "$scripts/lib/common.sh"
source "$scripts/lib/cloud.sh"

parse "$@"
name_tpu
for zone in "${zones[@]}"; do
    must_look
    if [[ $dry_run ]]; then delete; else release; fi
done
[[ $dry_run ]] || say "The run has no TPU in ${zones[*]} now."
