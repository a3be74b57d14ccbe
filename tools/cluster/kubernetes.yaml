# Two nodes of eight GPUs. Set the image, the volume claim and the command, then: kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: mpt
spec:
  # Headless, so that the first pod is found as mpt-0.mpt.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: mpt
---
apiVersion: batch/v1
kind: Job
metadata:
  name: mpt
spec:
  completionMode: Indexed
  # Both equal --nnodes.
  completions: 2
  parallelism: 2
  # A failure ends every pod, and each of them counts. So this allows three failures on two nodes.
  backoffLimit: 6
  # An eviction counts neither for the evicted pod, nor for the others, which save and exit with 143.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {containerName: mpt, operator: In, values: [143]}
  podReplacementPolicy: Failed
  template:
    spec:
      subdomain: mpt
      restartPolicy: Never
      # For the step to end and be saved.
      terminationGracePeriodSeconds: 600
      containers:
        - name: mpt
          image: registry.example.com/mpt:latest
          command:
            # This is torchrun, except that it passes on the exit code of a stop by SIGTERM.
            - python
            - -c
            - |
              import signal
              from torch.distributed.elastic.multiprocessing import SignalException
              from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
              from torch.distributed.run import main

              try:
                  main()
              except SignalException as stop:
                  raise SystemExit(128 + stop.sigval)
              except ChildFailedError as error:
                  codes = {failure.exitcode for failure in error.failures.values()}
                  if codes <= {143, -signal.SIGTERM}:
                      raise SystemExit(143)
                  raise
            - --nnodes=2
            - --nproc-per-node=gpu
            # A failure ends every pod, and the Job starts them again.
            - --node-rank=$(NODE_RANK)
            - --master-addr=mpt-0.mpt
            - --master-port=29500
            # After an eviction, one pod may wait for hours until the other has a node.
            - --rdzv-conf=timeout=86400
            - -m
            - mpt
          args: [ppo, /shared/run.yaml, parallel.tp=8, output=/shared/runs/first]
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT
              value: "570"
            - name: HF_HOME
              value: /shared/huggingface
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: mpt-shared  # ReadWriteMany
        # NCCL needs more than the default 64 MB.
        - name: shm
          emptyDir:
            medium: Memory
