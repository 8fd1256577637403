# Needs Prometheus, and this rule in prometheus-adapter, which sums a pod's replicas:
#
#   - seriesQuery: 'vllm:num_requests_waiting{namespace!="",pod!=""}'
#     resources: {overrides: {namespace: {resource: namespace}, pod: {resource: pod}}}
#     name: {as: vllm_num_requests_waiting}
#     metricsQuery: sum(<<.Series>>{<<.LabelMatchers>>}) by (<<.GroupBy>>)
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: dist-engine
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: dist-engine}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: vllm_num_requests_waiting}
        target: {type: AverageValue, averageValue: "8"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600  # an empty queue does not mean that a pod is spare
