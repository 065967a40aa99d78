#!/usr/bin/env bash
# See a run to its end on Cloud TPUs: get one, train, replace it when it is preempted, delete it.
#
#   tpu_scripts/launch.sh CONFIG gs://BUCKET/RUN --type v5e-16 --zone us-west4-a [key=value ...]
#
#   --type TYPE          v4-N, v5e-N, v5p-N or v6e-N. Repeat it for types to fall back on
#   --zone ZONE          repeat it for more zones; each type is tried in every zone, in order
#   --project PROJECT    by default, gcloud's own
#   --spot, --on-demand  spot is the default
#   --wait DURATION      in one queue, before the next is tried: 15m, or 6h if there is only one
#   --retries N          restarts in a row with no new checkpoint, as in `train --restarts`: 2
#   --idle DURATION      until a TPU with no training and no launcher deletes itself: 30m, or never
#   --include PATH       send this too, although git ignores it
#   --requirements FILE  further packages for the workers
#   --allow-change KEY   passed to `jaxresume train`
#   --runtime VERSION    the TPU's software image; by default, the one for its type
#   --create-flag FLAG   for `queued-resources create`: --create-flag=--network=research
#   --poll SECONDS       between two looks at the TPU: 30
#   --no-check           skip `jaxresume train --check`, which otherwise runs before any request
#   --dry-run            print the gcloud commands, and run none
#
# Ctrl-C leaves training running, and the same command attaches to it again.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
source "$scripts/lib/common.sh"
source "$scripts/lib/cloud.sh"
source "$scripts/lib/source.sh"
source "$scripts/lib/pack.sh"
source "$scripts/lib/launch_options.sh"
source "$scripts/lib/check.sh"

# How many looks in a row may find the workers out of reach, or only some of them running.
readonly PATIENCE=10

zone=''     # where the run's queued resource is, while there may be one
training='' # set while the workers may be training
accepted='' # set once the cloud is known to take these requests
ended=0     # the last attempt on this TPU that has had its outcome, though a worker may hang on
saved=0     # the step of the newest checkpoint seen
failures=0  # attempts that have ended since then

main() {
    read_options "$@"
    folder=$(mktemp -d)
    trap leave EXIT
    trap 'exit 75' INT TERM HUP
    find_source "$folder/source"
    pack "$checkout" "$folder" "$config" "$requirements" ${includes[@]+"${includes[@]}"}
    [[ -z $dry_run ]] || require_check
    saved=$(newest_checkpoint) || die 1 "Cannot list $run_dir. Check the bucket and your login."
    [[ -z $dry_run ]] || { rehearse && exit; }
    attach

    while true; do
        [[ $zone ]] || acquire
        follow
        training=''
        case $outcome in
            finished) finish 0 "The run has finished." ;;
            stopped) finish 3 "The run was stopped. The same command would resume it." ;;
            refused) finish 2 "A rerun cannot help. The reason is in the log above." ;;
            preempted) say "$name was preempted" && release ;;
            noticed) say "the cloud is about to take $name away" && sleep "$poll" ;;
            gave-up) finish 1 "Training has used up its restarts. See the log above." ;;
            unreachable) say "the workers cannot be reached" && count_failure && release ;;
            failed) count_failure ;;
        esac
    done
}

attach() {
    training=yes
    find_tpu
    [[ $state == ACTIVE ]] || training=''
    [[ $zone ]] || { require_check && return; }
    # An edit since the launch must not cut the user off from a TPU that costs money.
    passes_check || say "$name exists already, but any new attempt on it would be refused as above"
    say "attaching to $name in $zone, which is $state"
    accepted=yes
    [[ $training ]] || await_grant
}

# Goes round the types and zones until one of them gives a TPU.
acquire() {
    local type place refusals=0
    ended=0
    while true; do
        refusals=$((refusals + 1))
        for type in "${types[@]}"; do
            for place in "${zones[@]}"; do
                zone=$place
                say "requesting a $type in $zone, as $name"
                if ask_for "$type"; then accepted=yes refusals=0; fi
                await_grant # Also after an error: it may be only the answer that was lost.
                [[ -z $zone ]] || return 0
            done
        done
        if [[ -z $accepted ]] || ((refusals >= PATIENCE)); then
            die 1 "Every request was refused, as shown above. Check the types, zones and quota."
        fi
        sleep "$poll"
    done
}

ask_for() { request "$1" "${runtime:-$(runtime_for "$1")}" "${create_flags[@]}"; }

# Waits until the resource is ACTIVE, or clears it away. The cloud itself ends the wait, so that a
# request whose launcher has died is not granted days later.
await_grant() {
    local shown=''
    while true; do
        if look; then
            if [[ $shown ]] && deleted_by_user; then give_way; fi
            [[ $state == "$shown" ]] || say "$name is $state${failure:+: $failure}"
            case $state in
                ACTIVE) accepted=yes && return ;;
                FAILED | SUSPENDED | SUSPENDING | DELETING) release && return ;;
                '') zone='' && return ;;
            esac
            shown=$state
        fi
        sleep "$poll"
    done
}

# Starts an attempt unless one is running, and shows its log until there is an outcome.
follow() {
    local report attempt='' misses=0 strays=0
    while true; do
        look || { sleep "$poll" && continue; } # It is this computer that is cut off, not the TPU.
        if deleted_by_user; then give_way; fi
        [[ $state == ACTIVE ]] || { outcome=preempted && return; }

        if { [[ $attempt ]] || join_or_start; } && report=$(statuses); then
            misses=0
            show_news || say "the log could not be read this time"
            outcome=$(judge "$attempt" <<<"$report")
            if [[ $outcome == split ]] && ((++strays >= PATIENCE)); then
                report=${report//running/hung}
                outcome=$(judge "$attempt" <<<"$report")
            fi
            if [[ $outcome != running && $outcome != split ]]; then
                say "the workers' exit codes:$(awk '{ printf " %s", $2 }' <<<"$report")"
                ended=$attempt
                return
            fi
        elif ((++misses >= PATIENCE)); then
            # A run that still saves is well, whatever has become of SSH.
            advanced || { outcome=unreachable && return; }
            misses=0
        fi
        sleep "$poll"
    done
}

# One line for each worker: its last attempt, and "running", "none", or an exit code that may have a
# reason after it. A login script may print lines of its own.
statuses() {
    ask_workers status 'echo 0 none' | grep -E '^[0-9]+ (running|none|[0-9]+( noticed| gave-up)?)$'
}

show_news() { ask_workers news true; }

# Sets `attempt` to one that every worker has started.
join_or_start() {
    local report last
    report=$(statuses) || return
    last=$(sort -n <<<"$report" | awk 'END { print $1 }')
    if ((last == ended)) || ! grep -qx "$last running" <<<"$report"; then
        last=$((last + 1))
        say "starting attempt $last on this TPU"
        start "$last" || return
    elif grep -qv "^$last " <<<"$report"; then
        say "starting attempt $last on the workers that it did not reach"
        start "$last" || return
    else
        say "attempt $last is running, with the code and settings that it was started with"
    fi
    attempt=$last
}

start() {
    upload "$folder/jaxresume-job.tar.gz" || return
    training=yes
    # By the first two, training knows a lease whose holder is gone, and does not wait it out.
    local variables=("JAXRESUME_MACHINE=$machine" "JAXRESUME_DELETED_MACHINES=$deleted")
    [[ -z $cache ]] || variables+=("JAX_COMPILATION_CACHE_DIR=$cache")
    on_workers "tar -xzf jaxresume-job.tar.gz && $(
        quote env "${variables[@]}" bash "$WORKER" start "$1" "$idle" "$(delete_command)" \
            "$project" "locations/$zone/queuedResources/$name" "${train[@]}"
    )"
}

# From the workers' statuses to one word. Their exit codes differ: the worker that meets a fault
# gives the telling one, and the others exit 75 or are aborted for having lost it.
judge() {
    awk -v attempt="$1" '
        { count[$1 == attempt ? $2 : "none"]++ }
        $1 == attempt && $3 { count[$3]++ }
        END {
            if (count["running"]) print (count["running"] == NR ? "running" : "split")
            else if (count[2]) print "refused"
            else if (count[3]) print "stopped"
            else if (count["noticed"]) print "noticed"
            else if (count["gave-up"]) print "gave-up"
            else print (count[0] == NR ? "finished" : "failed")
        }'
}

# Whether there is a checkpoint newer than any seen before.
advanced() {
    local step
    step=$(newest_checkpoint) && ((step > saved)) && saved=$step failures=0
}

# For what `train --restarts` cannot see or fix: an installation that fails, a worker that is killed
# whole or cannot be reached, and a stop that leaves the TPU in place.
count_failure() {
    advanced || failures=$((failures + 1))
    ((failures <= retries)) ||
        finish 1 "Giving up: $failures attempts in a row saved nothing new. See the log above."
}

give_way() {
    training=''
    finish 3 "$name was deleted by a person, or for being idle. The same command would resume."
}

finish() {
    release
    die "$@"
}

# However the script ends, a TPU that is not training is not left behind.
leave() {
    set +e # The terminal may be gone.
    rm -rf "$folder"
    if [[ $zone && $training ]]; then
        say "$name in $zone is left running, and costs money. The same command attaches to it." \
            "To delete it: $(quote "$scripts/teardown.sh" "$run_dir" --zone "$zone" \
                ${project:+--project "$project"})"
    elif [[ $zone && -z $dry_run ]]; then
        release
    fi
}

rehearse() {
    local type zone
    find_tpu
    echo "# Each in turn, until one is granted:"
    for type in "${types[@]}"; do
        for zone in "${zones[@]}"; do ask_for "$type"; done
    done
    zone=${zones[0]}
    echo "# If that is in $zone:"
    start 1
    echo "# Every $poll seconds:"
    look
    statuses || true
    show_news
    echo "# After a preemption, and at the end:"
    delete
}

main "$@"
