# Clients talk to this. It passes their API key on, and the servers check it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dist-engine-router
spec:
  selector:
    matchLabels: {app: dist-engine, role: router}
  template:
    metadata:
      labels: {app: dist-engine, role: router}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1830  # as the servers have
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: dist-engine
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --vllm-pd-disaggregation
            - --prefill=http://dist-engine-prefill:8000
            - --decode=http://dist-engine-decode:8000
            - --policy=round_robin
            - --worker-startup-timeout-secs=3600
            - --worker-startup-check-interval=1
            - --health-check-interval-secs=5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # the port accepts connections only once both servers are ready
            httpGet: {path: /liveness, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # until the Service has stopped sending requests here
---
apiVersion: v1
kind: Service
metadata:
  name: dist-engine
spec:
  selector: {app: dist-engine, role: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
