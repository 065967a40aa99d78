# shellcheck shell=bash disable=SC2034,SC2154 # Its variables are shared with the scripts.
# The source of jaxresume that the workers install. It never comes from a package index.

readonly SOURCE_ARCHIVE=jaxresume-source.tar.gz

# find_source FOLDER sets `checkout` to a source tree that contains these scripts. That is the
# checkout around them, if there is one. Otherwise `jaxresume examples` has put an archive beside
# them, which is unpacked into FOLDER.
find_source() {
    checkout=${scripts%/*}
    if grep -qsx 'name = "jaxresume"' "$checkout/pyproject.toml"; then return 0; fi
    [[ -f $scripts/$SOURCE_ARCHIVE ]] ||
        die 2 "$scripts is not in a checkout of jaxresume, and has no $SOURCE_ARCHIVE." \
            "To get a complete copy, run: jaxresume examples DIR"
    checkout=$1
    rm -rf "$checkout"
    mkdir -p "$checkout"
    tar -xzf "$scripts/$SOURCE_ARCHIVE" -C "$checkout" ||
        die 2 "Cannot unpack $scripts/$SOURCE_ARCHIVE. Delete it, then run: jaxresume examples DIR"
    cp -R "$scripts/." "$checkout/tpu_scripts" # The user may have edited the scripts.
    rm "$checkout/tpu_scripts/$SOURCE_ARCHIVE"
    say "using the jaxresume in $scripts/$SOURCE_ARCHIVE"
}
