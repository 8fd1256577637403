apiVersion: apps/v1
kind: Deployment
metadata:
  name: dist-engine-decode
spec:
  selector:
    matchLabels: {app: dist-engine, role: decode}
  template:
    metadata:
      labels: {app: dist-engine, role: decode}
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
          args: &flags
            - --config=/etc/dist-engine/config.yaml
            - --data-parallel-size=2
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
          env: &env
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: dist-engine, key: hf-token, optional: true}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: dist-engine, key: api-key}
            - name: DIST_ENGINE_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: dist-engine, key: cluster-secret}
          resources: &resources
            requests: {cpu: "4", memory: 24Gi}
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
          command:  # with an empty key, the server would be open to all
            - sh
            - -c
            - |
              : "${VLLM_API_KEY:?is empty. Set api-key in the secret dist-engine.}"
              exec dist-engine serve "$@"
            - serve
          args: *flags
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
---
apiVersion: v1
kind: Service
metadata:
  name: dist-engine-decode
spec:
  selector: {app: dist-engine, role: decode}
  ports:
    - {name: http, port: 8000, targetPort: http}
