# shellcheck shell=bash disable=SC2154 # Its variables are shared with the scripts.
# `jaxresume train --check` on this computer, for what the workers will be given.

# Fails only if the workers would be refused too. A check that breaks down says nothing about them.
passes_check() {
    local program type code file=$config
    [[ $check ]] || return 0
    if ! program=$(command -v jaxresume); then
        say "jaxresume is not installed here (not on PATH), so the config is not checked"
        return 0
    fi
    [[ $program == /* ]] || program=$PWD/$program
    [[ $file == /* || $file == gs://* ]] || file=$PWD/$file
    # In a copy of what is sent, so that a file that git ignores is missing here too.
    mkdir "$folder/work"
    tar -xf "$folder/jaxresume-job/work.tar" -C "$folder/work" || die 1 "Cannot unpack the job."
    if [[ $(as_a_worker "$program" train --help) != *--remote* ]]; then
        say "$program has no train --check, so the config is not checked"
        return 0
    fi
    for type in "${types[@]}"; do
        code=0
        say "checking the launch for a $type"
        check_for "$type" "$program" train "$file" "run_dir=$run_dir" \
            ${for_train[@]+"${for_train[@]}"} --check --remote >&2 || code=$?
        ((code != 2)) || return 1
        ((code == 0)) || say "the check could not be completed on this computer; going on without it"
    done
}

# check_for TYPE COMMAND...
check_for() {
    local size=${1##*-}
    case $1 in
        v2-* | v3-*) as_a_worker "${@:2}" "--devices=$size" "--hosts=$(((size + 7) / 8))" ;;
        *)
            [[ $(runtime_for "$1") ]] || { say "the devices of a $1 are not known" && return 1; }
            as_a_worker "${@:2}" "--target=$1"
            ;;
    esac
}

# Runs a command with the source that the workers get, whichever version is installed here.
as_a_worker() {
    (cd "$folder/work" && PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH} "$@" </dev/null)
}

require_check() {
    passes_check ||
        die 2 "The workers would be refused, so no TPU is requested. Of your files they get only" \
            "those that git does not ignore, and those of --include. --no-check skips this check."
}
