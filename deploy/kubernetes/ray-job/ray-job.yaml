apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: dist-engine-batch
spec:
  entrypoint: python /opt/dist-engine/deploy/ray/batch.py HuggingFaceTB/SmolLM2-135M-Instruct --dp 2 --device cuda
  submissionMode: HTTPMode  # which needs no pod of its own
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        rayStartParams: {node-manager-port: "6380"}
        template:
          spec:
            enableServiceLinks: false
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 90
            securityContext: &nonroot
              runAsNonRoot: true
              runAsUser: 1000
              fsGroup: 1000
              seccompProfile: {type: RuntimeDefault}
            volumes: &volumes
              - name: cache
                persistentVolumeClaim: {claimName: dist-engine-cache}
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 8Gi}
            initContainers:
              - name: check
                image: dist-engine
                command: [dist-engine, check]
                args: [HuggingFaceTB/SmolLM2-135M-Instruct, --data-parallel-size, "2", --device, cuda]
                env: &env
                  - name: HF_TOKEN
                    valueFrom:
                      secretKeyRef: {name: dist-engine, key: hf-token, optional: true}
                  - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                  - {name: RAY_USAGE_STATS_REPORT_URL, value: disabled}
                resources: &resources
                  requests: {cpu: "4", memory: 16Gi}
                  limits: {nvidia.com/gpu: 1}
                securityContext: &restricted
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
                volumeMounts: &mounts
                  - {name: cache, mountPath: /cache}
                  - {name: shm, mountPath: /dev/shm}
            containers:
              - name: worker
                image: dist-engine
                env: *env
                resources: *resources
                securityContext: *restricted
                volumeMounts: *mounts
                startupProbe:
                  tcpSocket: {port: 6380}
                  periodSeconds: 5
                  failureThreshold: 720
                readinessProbe:
                  tcpSocket: {port: 6380}
                livenessProbe:
                  tcpSocket: {port: 6380}
    headGroupSpec:  # runs the driver, and has no GPU to check
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          enableServiceLinks: false
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 90
          securityContext: *nonroot
          volumes: *volumes
          containers:
            - name: head
              image: dist-engine
              env: *env
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              securityContext: *restricted
              volumeMounts: *mounts
              startupProbe:
                tcpSocket: {port: 6379}
                periodSeconds: 5
                failureThreshold: 720
              readinessProbe:
                tcpSocket: {port: 6379}
              livenessProbe:
                tcpSocket: {port: 6379}
