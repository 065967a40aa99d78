# Trains on spot machines until the run has finished. From the root of a checkout:
#
#   sky jobs launch examples/skypilot.yaml --env CONFIG=my.yaml --env RUN=gs://my-bucket/runs/a
#
# For more machines, add --num-nodes 4. docs/reference/preemption.md has the rest.
name: jaxresume
num_nodes: 1
workdir: .

resources:
  accelerators: L4:1
  use_spot: true
  job_recovery:
    # SkyPilot replaces lost machines by itself. 75 says that the run has saved and wants to go on.
    # Do not add 137: SkyPilot reports it for the nodes that it ends when another exits 2 or 3.
    recover_on_exit_codes: [75]
    # This would retry after 2 and 3 as well. `--restarts` below knows which failures to retry.
    max_restarts_on_errors: 0

envs:
  CONFIG: null
  RUN: null # in a bucket: a machine's own disk is lost with it
  OVERRIDES: "" # key=value words and flags for `jaxresume train`; they replace those below

setup: |
  set -e
  pip install uv
  uv venv --clear --python 3.12 ~/jaxresume-venv
  uv pip install --python ~/jaxresume-venv --constraint constraints.txt \
    '.[cuda12,text,datasets,images]'

run: |
  set -f # An override may hold a glob that is meant for jaxresume.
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
