# shellcheck shell=bash disable=SC2034,SC2154 # Its variables are shared with the scripts.
# The command line of launch.sh, checked before anything costs money.

switches='--spot --on-demand --no-check'
config='' train=() for_train=() types=() includes=() create_flags=()
spot=yes wait='' retries=2 idle=30m requirements='' runtime='' cache='' check=yes

read_options() {
    parse "$@"
    [[ $run ]] || die 2 "Give a config and a gs:// run directory. See --help."
    name_tpu
    ((${#types[@]})) || die 2 "Say which TPU to ask for: --type v5e-16."
    local type sent_config=$config
    for type in "${types[@]}"; do
        [[ $runtime || $(runtime_for "$type") ]] ||
            die 2 "$type is none of v4, v5e, v5p and v6e. For others, name an image with --runtime."
    done
    if [[ $config != gs://* ]]; then
        require_file "The config" "$config"
        sent_config=config.yaml
    fi
    train=("$sent_config" "$run_dir" ${for_train[@]+"${for_train[@]}"} "--restarts=$retries")
    case ${JAX_COMPILATION_CACHE_DIR-} in
        gs://*) cache=$JAX_COMPILATION_CACHE_DIR ;;
        ?*) say "JAX_COMPILATION_CACHE_DIR is not in gs://, so the workers keep theirs with the run" ;;
    esac
    if ((${#types[@]} * ${#zones[@]} > 1)); then wait=${wait:-15m}; else wait=${wait:-6h}; fi
    create_flags+=("--valid-until-duration=$wait" ${spot:+--spot})
}

argument() {
    if [[ -z $config ]]; then
        config=$1
    elif [[ -z $run ]]; then
        run=$1
    elif [[ $1 == run_dir=* ]]; then
        die 2 "The run directory is the second argument. Leave out $1."
    elif [[ $1 == ?*=* ]]; then
        for_train+=("$1")
    else
        die 2 "Cannot read the override '$1'. Write key=value: train.epochs=5."
    fi
}

option() {
    case $1 in
        --spot) spot=yes ;;
        --on-demand) spot='' ;;
        --no-check) check='' ;;
        # Google's documents say v5e, and its API says v5litepod.
        --type)
            [[ $2 != tpu7x* && $2 != v7* ]] ||
                die 2 "$2 cannot be requested as a queued resource: TPU7x needs GKE."
            expect "$@" 'v[0-9][a-z]*-[0-9]+' v5e-16 && types+=("${2/#v5e-/v5litepod-}")
            ;;
        --wait) expect "$@" '[1-9][0-9]*[smhd]' '15m or 6h' && wait=$2 ;;
        --idle) expect "$@" '[1-9][0-9]*[smhd]|never' '30m or never' && idle=$2 ;;
        --retries) expect "$@" '0|[1-9][0-9]*' 2 && retries=$2 ;;
        --runtime) runtime=$2 ;;
        --allow-change) for_train+=("$@") ;;
        --requirements) require_file "The requirements file" "$2" && requirements=$2 ;;
        --include)
            [[ -e $2 && $2 != /* && /$2/ != */../* ]] ||
                die 2 "--include takes a relative path in the working directory, not '$2'."
            includes+=("$2")
            ;;
        --create-flag)
            case ${2%%=*} in
                --labels | --node-* | --zone | --project)
                    die 2 "--create-flag cannot set ${2%%=*}: the launcher would lose its TPU."
                    ;;
            esac
            create_flags+=("$2")
            ;;
        *) unknown_option "$1" ;;
    esac
}

require_file() { [[ -f $2 && -r $2 ]] || die 2 "$1 '$2' is not a file that can be read."; }

runtime_for() {
    case $1 in
        v4-*) echo tpu-ubuntu2204-base ;;
        v5litepod-*) echo v2-alpha-tpuv5-lite ;;
        v5p-*) echo v2-alpha-tpuv5 ;;
        v6e-*) echo v2-alpha-tpuv6e ;;
    esac
}
