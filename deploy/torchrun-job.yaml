# Four machines of eight GPUs under torchrun. Set the image, the data and the claim for checkpoints.
apiVersion: v1
kind: Service
metadata:
  name: feedline-train
spec:
  # It gives each pod a name, which the others need before that pod is ready.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: feedline-train
  ports:
    - name: torchrun
      port: 29500
---
apiVersion: batch/v1
kind: Job
metadata:
  name: feedline-train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # When one rank fails, all do, and go on from the checkpoint.
  backoffLimit: 40
  template:
    spec:
      subdomain: feedline-train
      restartPolicy: OnFailure
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: trainer
          image: feedline:latest
          command:
            - torchrun
            - --nnodes=4
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=feedline-train-0.feedline-train
            - --master-port=29500
            - /opt/feedline/train.py
            - s3://bucket/imagenet-packed
            - --checkpoint=/checkpoints/feedline-train.pt
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: FEEDLINE_CACHE_DIR
              value: /cache
            # Each rank serves on this port plus its LOCAL_RANK.
            - name: FEEDLINE_METRICS_PORT
              value: "9400"
            - name: FEEDLINE_METRICS_HOST
              value: 0.0.0.0
          ports:
            - name: metrics
              containerPort: 9400
          # The port opens once all ranks have met and the data is open.
          startupProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 10
            failureThreshold: 180
          livenessProbe:
            httpGet:
              path: /healthz?max_wait=10m
              port: metrics
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          resources:
            limits:
              cpu: "64"
              memory: 512Gi
              nvidia.com/gpu: "8"
          volumeMounts:
            - name: cache
              mountPath: /cache
            - name: checkpoints
              mountPath: /checkpoints
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        # It outlasts a restart of the container. Choose a storage class of local disks.
        - name: cache
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                resources:
                  requests:
                    storage: 1Ti
        - name: checkpoints
          persistentVolumeClaim:
            claimName: checkpoints
        # It is for NCCL. Feedline needs none.
        - name: shared-memory
          emptyDir:
            medium: Memory
