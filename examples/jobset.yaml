# Trains on Kubernetes until the run has finished. It needs JobSet 0.10 or newer.
# Set the image, CONFIG, RUN, NOTICE and the number of replicas, and then:
#
#   kubectl apply -f examples/jobset.yaml
#
# See docs/reference/preemption.md for the details.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: jaxresume
spec:
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  coordinator:
    replicatedJob: hosts
    jobIndex: 0
    podIndex: 0
  failurePolicy:
    # Applies when training has used up its `--restarts`. It may still work on another node.
    maxRestarts: 2
    # Wait until the old pods are gone. If an old pod were still saving, a new pod would find the
    # run in use, and exit with code 2.
    restartStrategy: BlockingRecreate
    rules:
      - name: refusedOrStopped
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
        onJobFailureMessagePatterns: ["exit code [23] "]
      - name: preempted
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: hosts
      replicas: 1 # The number of nodes. Each has one pod, which uses all of its GPUs.
      template:
        spec:
          completionMode: Indexed
          completions: 1
          parallelism: 1
          backoffLimit: 0
          # Both rules fail the Job with the reason PodFailurePolicy, which the rules above match.
          podFailurePolicy:
            rules:
              - action: FailJob
                onExitCodes: {containerName: train, operator: In, values: [2, 3, 75]}
              - action: FailJob
                onPodConditions: [{type: DisruptionTarget, status: "True"}]
          template:
            spec:
              restartPolicy: Never
              # The time from SIGTERM to SIGKILL. It must be enough for three steps and a save.
              terminationGracePeriodSeconds: 120
              containers:
                - name: train
                  image: my-registry/my-image # It must contain jaxresume, bash and the config.
                  resources:
                    limits: {nvidia.com/gpu: "1"}
                  env:
                    - {name: CONFIG, value: config.yaml}
                    # The run directory: in a bucket, or on a volume that all pods mount.
                    - {name: RUN, value: "gs://my-bucket/runs/a"}
                    # Which cloud's preemption notice to listen for: gce, aws, azure, or "" for none.
                    - {name: NOTICE, value: gce}
                    # More key=value words and flags for `jaxresume train`. They override those below.
                    - {name: OVERRIDES, value: ""}
                    - name: COORDINATOR
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['jobset.sigs.k8s.io/coordinator']
                    - name: HOSTS
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['jobset.sigs.k8s.io/replicatedjob-replicas']
                    - name: HOST_INDEX
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['jobset.sigs.k8s.io/job-index']
                  command:
                    - bash
                    - -c
                    # `exec` lets SIGTERM reach jaxresume. `set -f` keeps bash from expanding a glob
                    # in OVERRIDES.
                    - |
                      set -f
                      export JAX_COMPILATION_CACHE_DIR=${JAX_COMPILATION_CACHE_DIR-${RUN%/}/compilation-cache}
                      exec jaxresume train "$CONFIG" "run_dir=$RUN" --restarts 3 \
                        checkpoint.every=auto ${NOTICE:+"train.notice=$NOTICE"} \
                        --coordinator "$COORDINATOR:8476" \
                        --num-processes "$HOSTS" --process-id "$HOST_INDEX" $OVERRIDES
