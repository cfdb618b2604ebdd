# Four nodes of eight GPUs, fed by service.yaml. Bring the JobSet controller, an image with CUDA
# and `dyncp[trainer,hf]`, and a ReadWriteMany claim named `checkpoints`.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  failurePolicy:
    maxRestarts: 10 # each resumes from the newest checkpoint
    rules: # an eviction or a pre-emption is no fault of the job's
      - action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
  network:
    enableDNSHostnames: true
  replicatedJobs:
    - name: nodes
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: 4
          parallelism: 4
          backoffLimit: 0 # one failure restarts the whole set
          podFailurePolicy:
            rules:
              - action: FailJob
                onPodConditions:
                  - type: DisruptionTarget
                    status: "True"
          template:
            spec:
              restartPolicy: Never
              # Time to finish a step and save. The default is 30 s, as is torchrun's own wait.
              terminationGracePeriodSeconds: 600
              containers:
                - name: trainer
                  image: dyncp-trainer:0.2.0
                  command:
                    - torchrun
                    - --nnodes=4
                    - --nproc-per-node=8
                    - --node-rank=$(NODE_RANK)
                    - --master-addr=train-nodes-0-0.train
                    - --master-port=29500
                    - -m
                    - dyncp.train
                  args:
                    - --scheduler-addr=dyncp-0.dyncp:50051,dyncp-1.dyncp:50051
                    - --scheduler-token-file=/secrets/token
                    - --dataset=train
                    - --run-name=train
                    - --model=/data/model
                    - --bf16
                    - --use-torch-fsdp2
                    - --global-batch-size=256
                    - --max-seqlen-per-dp-cp-rank=8192
                    - --train-iters=10000
                    - --cache-dir=/checkpoints/cache
                    - --save=/checkpoints/train
                    - --save-interval=500
                    - --async-save
                    - --keep-checkpoints=3
                    - --load=/checkpoints/train
                  env:
                    - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT # just below the grace period
                      value: "570"
                    - name: NODE_RANK
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
                  resources:
                    limits:
                      nvidia.com/gpu: 8
                      # Without an RDMA device, NCCL falls back to TCP between nodes. Your device
                      # plugin names it; `kubectl describe node` shows the name.
                      rdma/ib: 1
                  securityContext:
                    capabilities:
                      add: [IPC_LOCK] # RDMA pins its buffers
                  volumeMounts:
                    - name: datasets # at the service's path; otherwise add --data-path-map
                      mountPath: /data
                      readOnly: true
                    - name: checkpoints
                      mountPath: /checkpoints
                    - name: token
                      mountPath: /secrets
                      readOnly: true
                    - name: shared-memory
                      mountPath: /dev/shm
              volumes:
                - name: datasets
                  persistentVolumeClaim:
                    claimName: datasets
                    readOnly: true
                - name: checkpoints
                  persistentVolumeClaim:
                    claimName: checkpoints
                - name: token
                  secret:
                    secretName: dyncp-token
                - name: shared-memory
                  emptyDir:
                    medium: Memory
