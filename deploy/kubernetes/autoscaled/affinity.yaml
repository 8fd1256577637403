# Each pod has its own prefix cache, so a client should keep to one pod.
apiVersion: v1
kind: Service
metadata:
  name: dist-engine
spec:
  sessionAffinity: ClientIP
