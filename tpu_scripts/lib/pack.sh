# shellcheck shell=bash
# What the workers are sent. It is packed once, so that an edit made while a run is under way does
# not reach the TPU that follows a preemption.

readonly MOST_MEGABYTES=100

# pack CHECKOUT FOLDER CONFIG REQUIREMENTS [PATH]... writes FOLDER/jaxresume-job.tar.gz.
pack() {
    local checkout=$1 folder=$2 config=$3 requirements=$4 job=$2/jaxresume-job path
    shift 4
    export COPYFILE_DISABLE=1 # The tar of macOS would add a ._ file for each file.
    mkdir "$job"
    cp "$checkout/tpu_scripts/lib/worker.sh" "$job"
    [[ $config == gs://* ]] || cp -- "$config" "$job/config.yaml"
    [[ -z $requirements ]] || cp -- "$requirements" "$job/requirements.txt"
    tar -cf "$job/checkout.tar" --exclude=__pycache__ -C "$checkout" \
        pyproject.toml README.md constraints.txt jaxresume tpu_scripts

    working_files >"$folder/files"
    require_small "$folder/files"
    for path; do printf './%s\0' "$path"; done >>"$folder/files"
    tar -chf "$job/work.tar" --null -T "$folder/files"
    tar -czf "$folder/jaxresume-job.tar.gz" -C "$folder" jaxresume-job
}

working_files() {
    local path
    if [[ $(git rev-parse --is-inside-work-tree 2>&1) == true ]]; then
        git ls-files -z --cached --others --exclude-standard
    else
        find . \( -name '.?*' -o -name __pycache__ \) -prune -o ! -type d -print0
    fi | while IFS= read -r -d '' path; do
        [[ ! -e $path ]] || printf './%s\0' "${path#./}"
    done
}

require_small() {
    local sizes megabytes
    [[ -s $1 ]] || return 0
    sizes=$(xargs -0 du -skL <"$1" | sort -rn)
    megabytes=$(awk '{ sum += $1 } END { print int(sum / 1024) }' <<<"$sizes")
    ((megabytes <= MOST_MEGABYTES)) ||
        die 2 "The working directory holds $megabytes MB, and at most $MOST_MEGABYTES are sent" \
            "unasked. The largest file is $(sed -n '1s/^[0-9]*.//p' <<<"$sizes"). Keep data in a" \
            "bucket; or have git ignore it, and name it with --include if it must go along."
}
