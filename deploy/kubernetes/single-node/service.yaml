apiVersion: v1
kind: Service
metadata:
  name: dist-engine
spec:
  selector: {app: dist-engine}
  ports:
    - {name: http, port: 8000, targetPort: http}
