# shellcheck shell=bash disable=SC2034,SC2154 # Its variables are shared with the scripts.
# Messages, quoting, and the options that name a run's TPU. All of it runs under bash 3.2, where
# `set -u` takes an empty array for an unset one: hence ${list[@]+"${list[@]}"}.

run='' zones=() project='' poll=30 dry_run=''

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

# die CODE MESSAGE
die() {
    say "${*:2}"
    exit "$1"
}

# The comment at the head of the script is its help.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

# Prints its arguments so that a shell reads the same ones back.
quote() {
    local word line='' plain='^[A-Za-z0-9_./:=@,+-]+$'
    for word; do
        if ! [[ $word =~ $plain ]]; then
            # Not ${word//}: the rules for quotes in its replacement changed in bash 4.3 and 5.2.
            word=$(printf '%s.' "$word" | LC_ALL=C sed "s/'/'\\\\''/g")
            word="'${word%.}'"
        fi
        line="$line $word"
    done
    printf '%s\n' "${line# }"
}

# expect OPTION VALUE PATTERN EXAMPLE
expect() { [[ $2 =~ ^($3)$ ]] || die 2 "$1 must be like $4, not '$2'."; }

# Reads a command line. A script with more to read defines `option NAME VALUE` and `argument WORD`
# anew, and lists in `switches` its options that take no value.
parse() {
    local name
    while (($#)); do
        name=${1%%=*}
        if [[ $1 != -* ]]; then
            argument "$1"
        elif [[ " -h --help --dry-run ${switches-} " == *" $name "* ]]; then
            [[ $1 == "$name" ]] || die 2 "$name takes no value."
            shared_option "$name" ''
        elif [[ $1 == *=* ]]; then
            shared_option "$name" "${1#*=}"
        else
            (($# > 1)) || die 2 "$name is unknown or lacks its value. See --help."
            shift
            shared_option "$name" "$1"
        fi
        shift
    done
}

shared_option() {
    case $1 in
        -h | --help) usage && exit ;;
        --dry-run) dry_run=yes ;;
        --project) project=$2 ;;
        --poll) expect "$@" '[0-9]*\.?[0-9]+' '30, in seconds' && poll=$2 ;;
        --zone) expect "$@" '[a-z]+-[a-z]+[0-9]+-[a-z0-9]+' us-west4-a && zones+=("$2") ;;
        *) option "$@" ;;
    esac
}

unknown_option() { die 2 "There is no option $1. See --help."; }

option() { unknown_option "$1"; }

argument() {
    [[ -z $run ]] || die 2 "'$1' is one argument too many. See --help."
    run=$1
}
