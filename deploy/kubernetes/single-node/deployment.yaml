apiVersion: apps/v1
kind: Deployment
metadata:
  name: dist-engine
spec:
  selector:
    matchLabels: {app: dist-engine}
  template:
    metadata:
      labels: {app: dist-engine}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1830  # covers the preStop sleep and --shutdown-timeout
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: config
          configMap: {name: dist-engine}
        - name: cache
          persistentVolumeClaim: {claimName: dist-engine-cache}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
      initContainers:
        - name: check
          image: dist-engine
          command: [dist-engine, check]
          args: [--config, /etc/dist-engine/config.yaml]
          env: &env
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: dist-engine, key: hf-token, optional: true}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: dist-engine, key: api-key}
          resources: &resources
            requests: {cpu: "4", memory: 24Gi}  # with kv-offloading-size
            limits: {nvidia.com/gpu: 2}
          securityContext: &restricted
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: config, mountPath: /etc/dist-engine}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: serve
          image: dist-engine
          command: [sh, -c]
          args:  # with an empty key, the server would be open to all
            - |
              : "${VLLM_API_KEY:?is empty. Set api-key in the secret dist-engine.}"
              exec dist-engine serve --config /etc/dist-engine/config.yaml
          env: *env
          resources: *resources
          securityContext: *restricted
          volumeMounts: *mounts
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # the port accepts connections only once the engine is ready
            httpGet: {path: /live, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # until the Service has stopped sending requests here
