#!/usr/bin/env bash
# Show what the workers of a run's present TPU have logged.
#
#   tpu_scripts/logs.sh gs://BUCKET/RUN --zone ZONE... [--project PROJECT] [--follow] [--dry-run]
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
source "$scripts/lib/common.sh"
source "$scripts/lib/cloud.sh"

switches=--follow follow=''
option() { if [[ $1 == --follow ]]; then follow=' -f'; else unknown_option "$1"; fi; }

parse "$@"
name_tpu
find_tpu
[[ -z $dry_run ]] || zone=${zones[0]} state=ACTIVE
[[ $state == ACTIVE ]] ||
    die 1 "The run has no active TPU in ${zones[*]}, and logs go with their TPU." \
        "Its history is kept: $(quote jaxresume history "$run_dir")"
ask_workers "log -n +1$follow" 'echo Training has not been started on this worker.'
