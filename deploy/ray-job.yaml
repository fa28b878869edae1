# A trainer with one GPU on the head, and CPU nodes that come as its loader asks for actors.
# It needs the KubeRay operator. Set the image, the data and the claim for checkpoints.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: feedline-train
spec:
  entrypoint: >-
    python /opt/feedline/train.py s3://bucket/imagenet-packed
    --checkpoint=/checkpoints/feedline-train.pt --actors=16
  entrypointNumGpus: 1
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        # The head's cores are the trainer's own, so no actor may start there.
        num-cpus: "0"
      template:
        spec:
          securityContext: &as-user
            runAsNonRoot: true
            fsGroup: 1000
          containers:
            - name: ray-head
              image: feedline:latest
              env: &cache-folder
                - name: FEEDLINE_CACHE_DIR
                  value: /cache
              resources:
                limits:
                  cpu: "12"
                  memory: 64Gi
                  nvidia.com/gpu: "1"
              volumeMounts:
                - name: cache
                  mountPath: /cache
                - name: checkpoints
                  mountPath: /checkpoints
          volumes:
            - &cache-volume
              name: cache
              ephemeral:
                volumeClaimTemplate:
                  spec:
                    accessModes: [ReadWriteOnce]
                    resources:
                      requests:
                        storage: 200Gi
            - name: checkpoints
              persistentVolumeClaim:
                claimName: checkpoints
    workerGroupSpecs:
      # These may be spot instances: what is lost with one is done again.
      - groupName: cpus
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *as-user
            containers:
              - name: ray-worker
                image: feedline:latest
                env: *cache-folder
                resources:
                  limits:
                    cpu: "16"
                    memory: 32Gi
                volumeMounts:
                  - name: cache
                    mountPath: /cache
            volumes:
              - *cache-volume
