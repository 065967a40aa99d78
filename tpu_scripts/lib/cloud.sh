# shellcheck shell=bash disable=SC2034,SC2154 # Its variables are shared with the scripts.
# Every call of gcloud. A run has at most one queued resource, which is named after the run's
# directory and labelled with the user who made it. Nothing is remembered on this computer.

readonly WORKER=jaxresume-job/worker.sh
readonly DELETE_TRIES=40
# A connection to a TPU that has been preempted would hang.
readonly TIMEOUTS=(-oConnectTimeout=10 -oServerAliveInterval=15)

deleted='' # the machines that are known to be gone, with commas between them

exec 3>&1 # Where --dry-run prints, even from a command whose output is being read.

cloud() {
    set -- gcloud "$@" ${project:+"--project=$project"} --quiet
    if [[ $dry_run ]]; then quote "$@" >&3; else "$@" </dev/null 3>&-; fi
}

# From the command line, sets run_dir, and the name and owner of its TPU.
name_tpu() {
    run_dir=$run
    while [[ $run_dir == */ ]]; do run_dir=${run_dir%/}; done
    [[ $run_dir == gs://?*/?* && $run_dir != *[\#?*[]* ]] ||
        die 2 "The run directory must be gs://BUCKET/PATH, with none of # ? * [ in it, not" \
            "'$run'. A TPU's own disk is lost with it."
    ((${#zones[@]})) || die 2 "Say where the TPU is to be: --zone us-west4-a."
    [[ $dry_run ]] || command -v gcloud >/dev/null ||
        die 2 "gcloud is not on PATH. Install the Google Cloud CLI, then run: gcloud auth login"
    name=jr-$(slug "${run_dir##*/}")-$(printf %s "$run_dir" | cksum | awk '{print $1}')
    owner=$(slug "${USER:-$(id -un)}")
}

slug() {
    printf %s "$1" | LC_ALL=C tr '[:upper:]' '[:lower:]' | LC_ALL=C tr -c a-z0-9 - | cut -c-24
}

# Sets state (empty if `zone` has no such resource), initiator, maker, failure, and machine: a name
# that no other TPU of this run has had. It lists instead of describing, so that "there is none" is
# an answer and never has to be told from an error.
look() {
    local rows created fields='name.basename(),createTime,state.state,state.stateInitiator'
    fields+=',tpu.nodeSpec[0].node.labels.jaxresume_owner,state.failedData.error.message'
    rows=$(cloud compute tpus queued-resources list --zone="$zone" \
        --format="value[separator='|']($fields)" --verbosity=error) || return
    IFS='|' read -r _ created state initiator maker failure <<<"$(sed -n "/^$name|/p" <<<"$rows")"
    machine=${created:+$zone/$name/$created}
    [[ -z $state || $maker == "$owner" ]] ||
        abandon 2 "$name in $zone was not made by launch.sh for $owner, so it is left alone: its" \
            "label jaxresume_owner is '$maker'. Ask its owner, or choose another run directory."
}

must_look() {
    look || abandon 1 "Cannot list the TPUs in $zone. Check the zone, the project and your login."
}

# Like `die`, but no clean-up will touch the resource.
abandon() {
    zone=''
    die "$@"
}

# Sets zone to the first that has the run's resource, or to nothing.
find_tpu() {
    for zone in "${zones[@]}"; do
        must_look
        [[ -z $state ]] || return 0
    done
    zone=''
}

# request TYPE RUNTIME [FLAG]...
request() {
    cloud compute tpus queued-resources create "$name" --zone="$zone" --node-id="$name" \
        --accelerator-type="$1" --runtime-version="$2" --labels=jaxresume_owner="$owner" \
        "${@:3}" >&2
}

delete() { cloud compute tpus queued-resources delete "$name" --zone="$zone" --force; }

delete_command() { dry_run=yes delete 3>&1; }

# A preemption leaves the resource behind, suspended by the service.
deleted_by_user() { [[ -z $state || $state == DELETING || $state-$initiator == SUSPEND*-USER ]]; }

# Deletes until a listing shows it gone: a resource that is between two states refuses at first.
release() {
    local try deleting=''
    for ((try = 0; try < DELETE_TRIES; try++)); do
        if look; then
            if [[ -z $state ]]; then
                [[ -z $deleting ]] || deleted+=${deleted:+,}$deleting
                zone='' && return
            fi
            [[ $state == FAILED ]] || deleting=$machine # A request that failed had no machine.
            say "deleting $name in $zone"
            delete >&2 && continue
        fi
        sleep "$poll"
    done
    abandon 1 "$name could not be deleted, and MAY STILL COST MONEY." \
        "Delete it with: $(delete_command)"
}

# gcloud narrates each connection, which is of interest only when one fails.
hushed() {
    local said status=0
    { said=$("$@" 2>&1 >&4 4>&-) || status=$?; } 4>&1
    ((status == 0)) || printf '%s\n' "$said" >&2
    return "$status"
}

upload() {
    hushed cloud compute tpus tpu-vm scp "$1" "$name:" --zone="$zone" --worker=all \
        "${TIMEOUTS[@]/#/--scp-flag=}"
}

# The command may run twice on a worker: gcloud sends it again when a connection breaks.
on_workers() {
    hushed cloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all \
        "${TIMEOUTS[@]/#/--ssh-flag=}" --command="$1"
}

# Runs a command of worker.sh, or the second argument on a worker that has not been sent it yet.
ask_workers() { on_workers "if [ -f $WORKER ]; then bash $WORKER $1; else $2; fi"; }

# Prints the step of the run's newest checkpoint, or 0.
newest_checkpoint() {
    cloud storage objects list "$run_dir/checkpoints/*/manifest.json" --format='value(name)' |
        awk -F/ 'NF > 1 && $(NF-1) + 0 > step { step = $(NF-1) + 0 } END { print step + 0 }'
}
