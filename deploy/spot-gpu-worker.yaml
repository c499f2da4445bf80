# A --worker-pod-template: spot nodes with GPUs, and S3 keys from a Secret.
spec:
  nodeSelector:
    karpenter.sh/capacity-type: spot
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    # The one with no image is the worker's.
    - envFrom:
        - secretRef: {name: s3-keys}
