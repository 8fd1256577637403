# The LeaderWorkerSet takes its own name for the headless Service of its pods.
apiVersion: v1
kind: Service
metadata:
  name: dist-engine-api
spec:
  selector: {app: dist-engine, role: leader}
  ports:
    - {name: http, port: 8000, targetPort: http}
