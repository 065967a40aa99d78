# Trains on spot machines until the run has finished. Run this from the root of a checkout, or from
# a folder that `jaxresume examples` has filled:
#
#   sky jobs launch examples/skypilot.yaml --env CONFIG=my.yaml --env RUN=gs://my-bucket/runs/a
#
# For more machines, add --num-nodes 4. See docs/guides/spot-gpus.md for a first run, and
# docs/reference/preemption.md for the details.
name: jaxresume
num_nodes: 1
workdir: .

resources:
  accelerators: L4:1
  use_spot: true
  job_recovery:
    # SkyPilot replaces lost machines by itself. Exit code 75 means that the run was interrupted
    # and should resume. Do not add 137: when one node exits with 2 or 3, SkyPilot kills the other
    # nodes and reports 137 for them.
    recover_on_exit_codes: [75]
    # Keep this at 0, or SkyPilot would also restart a run that was refused (2) or stopped (3).
    # `--restarts`, below, retries only the failures that a retry can help.
    max_restarts_on_errors: 0

envs:
  CONFIG: null
  RUN: null # The run directory. It must be in a bucket, because a machine's disk is lost with it.
  OVERRIDES: "" # More key=value words and flags for `jaxresume train`. They override those below.

setup: |
  set -e
  # Outside a checkout, the source of jaxresume is in this archive.
  if [ -f tpu_scripts/jaxresume-source.tar.gz ]; then
    source=$(mktemp -d)
    tar -xzf tpu_scripts/jaxresume-source.tar.gz -C "$source"
    cd "$source"
  fi
  pip install uv
  uv venv --clear --python 3.12 ~/jaxresume-venv
  uv pip install --python ~/jaxresume-venv --constraint constraints.txt \
    '.[cuda12,text,datasets,images]'

run: |
  set -f # Do not expand a glob in OVERRIDES: it is meant for jaxresume.
  export PATH=~/jaxresume-venv/bin:$PATH
  export JAX_COMPILATION_CACHE_DIR=${JAX_COMPILATION_CACHE_DIR-${RUN%/}/compilation-cache}
  case $SKYPILOT_CLUSTER_INFO in
    *'"cloud": "GCP"'*) notice=gce ;;
    *'"cloud": "AWS"'*) notice=aws ;;
    *'"cloud": "Azure"'*) notice=azure ;;
    *) notice= ;;
  esac
  exec jaxresume train "$CONFIG" "run_dir=$RUN" --restarts 3 \
    checkpoint.every=auto ${notice:+"train.notice=$notice"} \
    --coordinator "$(head -n 1 <<<"$SKYPILOT_NODE_IPS"):8476" \
    --num-processes "$SKYPILOT_NUM_NODES" --process-id "$SKYPILOT_NODE_RANK" $OVERRIDES
