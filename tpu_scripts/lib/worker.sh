#!/usr/bin/env bash
# The launcher's agent on each worker, unpacked beside the job. A worker is Linux.
set -euo pipefail
cd "$(dirname "$0")"
job=$PWD

# Prints the number of the last attempt, and "running" or its exit code and reason. An attempt that
# has left no code and no longer holds the lock was killed.
status() {
    local result=running
    [[ -s attempt ]] || { echo "0 none" && return; }
    if flock --nonblock --shared lock true; then result=137; fi
    [[ ! -s exit-code ]] || result=$(<exit-code)
    echo "$(<attempt) $result"
}

# start ATTEMPT IDLE DELETE-COMMAND PROJECT RESOURCE TRAIN-ARGUMENT...
start() {
    [[ $(status) != "$1 "* ]] || return 0
    exec 9>>lock
    if ! flock --nonblock 9; then
        # What is left of the last attempt still holds the chips.
        kill -KILL -- "-$(<group)" || true
        flock --wait 60 9
    fi
    rm -rf exit-code checkout work
    # Building jaxresume needs these two folders. Training does not need their files.
    mkdir -p checkout/configs checkout/examples work
    tar -xf checkout.tar -C checkout
    tar -xf work.tar -C work
    echo "$1" >attempt
    # nohup as well, since systemd sends a login's processes SIGHUP along with SIGTERM at shutdown.
    setsid --wait nohup bash worker.sh detach "$@" </dev/null >>log 2>&1
}

# It forks only here, in the new session, so that the connection cannot close a moment too early.
detach() {
    echo $$ >group
    supervise "$@" &
}

supervise() {
    local attempt=$1 idle=$2 delete=$3 project=$4 resource=$5 config=$6 code=0
    shift 6
    [[ $config == gs://* ]] || config=$job/$config
    [[ ! -f requirements.txt ]] || export JAXRESUME_REQUIREMENTS=$job/requirements.txt
    trap : TERM # A shutdown signals training too, and this shell has to outlast its save.
    (cd work && exec bash "$job/checkout/tpu_scripts/train.sh" "$config" "$@") || code=$?
    trap - TERM
    echo "$code$(reason_for "$code")" >exit-code
    exec 9>&-

    [[ $idle != never ]] || return 0
    while sleep "$idle" && [[ $(<attempt) == "$attempt" ]]; do
        echo "No launcher has come for $idle, so this TPU deletes itself."
        # The image's gcloud may be too old to know the command, or may be missing.
        if timeout 2m bash -c "$delete --async" || delete_by_api "$project" "$resource"; then
            return 0
        fi
        echo "It was not deleted, and STILL COSTS MONEY. The next try is in $idle."
    done
}

# What the launcher needs to know beside an exit code, if anything.
reason_for() {
    if (($1 == 75)) && has_notice 2>/dev/null; then
        echo " noticed"
    elif [[ $(tail -n 1 log) == "error: Giving up"* ]]; then
        echo " gave-up"
    fi
}

has_notice() {
    [[ $(metadata instance/preempted) == TRUE ]] ||
        [[ $(metadata instance/maintenance-event) == TERMINATE* ]]
}

# delete_by_api PROJECT RESOURCE, as the VM's service account. No PROJECT means the VM's own.
delete_by_api() {
    local project=$1 api=${CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU:-https://tpu.googleapis.com/} token
    [[ $project ]] || project=$(metadata project/project-id) || return
    token=$(metadata instance/service-accounts/default/token |
        sed -n 's/.*"access_token" *: *"\([^"]*\)".*/\1/p') || return
    # From the standard input, since other users of the machine can read a command line.
    fetch --request DELETE --config - "${api%/}/v2/projects/$project/$2?force=true" \
        <<<"header = \"Authorization: Bearer $token\"" >/dev/null
}

metadata() {
    fetch --noproxy '*' --header 'Metadata-Flavor: Google' \
        "http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1/$1"
}

fetch() { curl --silent --show-error --fail --max-time 60 --retry 3 "$@"; }

# A worker's host name ends in w-NUMBER.
signed() { sed --unbuffered "s/^/[w${HOSTNAME##*-w-}] /"; }

# The lines that no launcher has shown yet.
news() {
    local shown=0 lines
    [[ -f log ]] || return 0
    [[ ! -s shown ]] || shown=$(<shown)
    lines=$(wc -l <log)
    head -n "$lines" log | tail -n "+$((shown + 1))" | signed
    echo "$lines" >shown
}

# log TAIL-ARGUMENT...
log() { tail "$@" log | signed; }

"$@"
