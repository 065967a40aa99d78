#!/usr/bin/env bash
# On a TPU VM: install Python and jaxresume, then start the run or resume it.
#
#   tpu_scripts/train.sh CONFIG RUN_DIR [key=value ...] [--allow-change KEY]... [--restarts N]
#
# Run it on every worker of the slice. It becomes `jaxresume train`, with that command's signals
# and exit codes. JAXRESUME_REQUIREMENTS may name a file of further packages to install.
#
# jaxresume is installed from the checkout that this script is in. In a copy made by
# `jaxresume examples`, it is installed from jaxresume-source.tar.gz in this script's folder.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
source "$scripts/lib/common.sh"
source "$scripts/lib/source.sh"

readonly UV_VERSION=0.13.15 PYTHON_VERSION=3.12
# Every extra that a run can need. A config does not show them all: its data or its own task may.
readonly EXTRAS=tpu,text,datasets,images
readonly tools=$HOME/.jaxresume/tools venv=$HOME/.jaxresume/venv

# The Python of a TPU VM may be too old for JAX, but it can fetch uv, and uv a newer Python.
install() {
    local uv=$tools/bin/uv own=${JAXRESUME_REQUIREMENTS-}
    [[ -z $own || $own == /* ]] || own=$PWD/$own
    [[ -x $uv ]] ||
        python3 -m pip install --quiet --upgrade --target "$tools" "uv==$UV_VERSION" || return
    [[ -x $venv/bin/python ]] || "$uv" venv --quiet --python "$PYTHON_VERSION" "$venv" || return
    "$uv" pip install --quiet --directory "$checkout" --python "$venv/bin/python" \
        --constraint constraints.txt --reinstall-package jaxresume \
        ".[$EXTRAS]" ${own:+--requirement "$own"}
}

case ${1-} in -h | --help) usage && exit ;; esac
(($# >= 2)) || die 2 "Give a config and a run directory. See --help."
run_dir=$2
set -- "$1" "run_dir=$run_dir" "${@:3}"

find_source "$HOME/.jaxresume/source"
say "installing into $venv"
# uv fails with code 2, which would say that a retry cannot help.
install || die 1 "The installation failed, for the reason above."

missing=$("$venv/bin/python" "$scripts/lib/missing_settings.py" "$@")
for setting in $missing; do
    say "adding $setting"
    set -- "$@" "$setting"
done
# With the run, so that the TPU that follows this one need not compile again.
export JAX_COMPILATION_CACHE_DIR=${JAX_COMPILATION_CACHE_DIR-${run_dir%/}/compilation-cache}
PYTHONUNBUFFERED=1 exec "$venv/bin/jaxresume" train "$@"
