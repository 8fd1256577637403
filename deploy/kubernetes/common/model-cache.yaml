# Weights and compiled kernels, shared by all pods. It needs a storage class that has ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dist-engine-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
