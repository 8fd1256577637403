# A group's leader serves, and its other pods run ranks for it.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: dist-engine
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: None  # the engine itself restarts a replica when its pod is back
    leaderTemplate:
      metadata:
        labels: {app: dist-engine, role: leader}
        annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 90  # covers the preStop sleep and --shutdown-timeout
        securityContext: &nonroot
          runAsNonRoot: true
          runAsUser: 1000
          fsGroup: 1000
          seccompProfile: {type: RuntimeDefault}
        volumes: &volumes
          - name: config
            configMap: {name: dist-engine}
          - name: cache
            persistentVolumeClaim: {claimName: dist-engine-cache}
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 8Gi}
        initContainers: &check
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
                  secretKeyRef: {name: dist-engine, key: api-key, optional: true}
              - name: DIST_ENGINE_CLUSTER_SECRET
                valueFrom:
                  secretKeyRef: {name: dist-engine, key: cluster-secret}
            resources: &resources
              requests: {cpu: "4", memory: 16Gi}
              limits: {nvidia.com/gpu: 1}
            securityContext: &restricted
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts: &mounts
              - {name: config, mountPath: /etc/dist-engine}
              - {name: cache, mountPath: /cache}
              - {name: shm, mountPath: /dev/shm}
        containers:
          - name: leader
            image: dist-engine
            args:
              - --config=/etc/dist-engine/config.yaml
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
            env: *env
            resources: *resources
            securityContext: *restricted
            volumeMounts: *mounts
            ports:
              - {name: http, containerPort: 8000}
            startupProbe:  # the port accepts connections only once the engine is ready
              httpGet: {path: /health, port: http}
              periodSeconds: 5
              failureThreshold: 720
            readinessProbe:
              httpGet: {path: /ready, port: http}
              periodSeconds: 5
              timeoutSeconds: 3
            livenessProbe:
              httpGet: {path: /health, port: http}
              timeoutSeconds: 5
            lifecycle:
              preStop:
                sleep: {seconds: 5}  # until the Service has stopped sending requests here
    workerTemplate:
      metadata:
        labels: {app: dist-engine, role: worker}
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 90
        securityContext: *nonroot
        volumes: *volumes
        initContainers: *check
        containers:
          - name: worker  # it has no port to probe, and the leader's probes cover its ranks
            image: dist-engine
            args:
              - --config=/etc/dist-engine/config.yaml
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --headless
            env: *env
            resources: *resources
            securityContext: *restricted
            volumeMounts: *mounts
            lifecycle:
              preStop:
                sleep: {seconds: 70}  # its ranks must outlast the leader's drain
