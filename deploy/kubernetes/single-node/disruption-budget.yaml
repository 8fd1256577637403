apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dist-engine
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: dist-engine}
