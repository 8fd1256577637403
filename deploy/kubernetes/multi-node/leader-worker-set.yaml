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
        terminationGracePeriodSeconds: 1830  # covers the preStop sleep and --shutdown-timeout
        securityContext: &user
          runAsUser: 0  # a capability such as IPC_LOCK has no effect for any other user
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        volumes: &volumes
          - name: config
            configMap: {name: dist-engine}
          - name: cache
            persistentVolumeClaim: {claimName: dist-engine-cache}
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 32Gi}
        initContainers: &check
          - name: check
            image: dist-engine
            workingDir: /root
            command: [dist-engine, check]
            args: [--config, /etc/dist-engine/config.yaml]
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
              requests: {cpu: "32", memory: 512Gi}  # with its share of kv-offloading-size
              limits:
                nvidia.com/gpu: 8
                rdma/ib: 1  # use the name that your RDMA device plugin gives it
            securityContext: &capabilities
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL], add: [IPC_LOCK]}  # RDMA pins its buffers
            volumeMounts: &mounts
              - {name: config, mountPath: /etc/dist-engine}
              - {name: cache, mountPath: /cache}
              - {name: shm, mountPath: /dev/shm}
        containers:
          - name: leader
            image: dist-engine
            workingDir: /root
            command: [sh, -c]
            args:  # with an empty key, the server would be open to all
              - |
                : "${VLLM_API_KEY:?is empty. Set api-key in the secret dist-engine.}"
                exec dist-engine serve --config=/etc/dist-engine/config.yaml \
                  --nnodes=$(LWS_GROUP_SIZE) --node-rank=$(LWS_WORKER_INDEX) --master-addr=$(LWS_LEADER_ADDRESS)
            env: *env
            resources: *resources
            securityContext: *capabilities
            volumeMounts: *mounts
            ports:
              - {name: http, containerPort: 8000}
            startupProbe:  # the port accepts connections only once the engine is ready
              httpGet: {path: /live, port: http}
              periodSeconds: 5
              failureThreshold: 2880  # four hours, since the first start downloads the weights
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
    workerTemplate:
      metadata:
        labels: {app: dist-engine, role: worker}
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 1830
        securityContext: *user
        volumes: *volumes
        initContainers: *check
        containers:
          - name: worker  # it has no port to probe, and the leader's probes cover its ranks
            image: dist-engine
            workingDir: /root
            args:
              - --config=/etc/dist-engine/config.yaml
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --headless
            env: *env
            resources: *resources
            securityContext: *capabilities
            volumeMounts: *mounts
            lifecycle:
              preStop:
                exec:  # its ranks must outlast the leader's drain, during which the leader is live but not ready
                  command:
                    - sh
                    - -c
                    - |
                      answers() { wget -q -t 1 -T 10 --no-proxy -O /dev/null "http://$LWS_LEADER_ADDRESS:8000$1"; }
                      sleep 10
                      while answers /live && ! answers /ready; do sleep 1; done
