# NIXL cannot authenticate its peers, so only the API is open to other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dist-engine
spec:
  podSelector:
    matchLabels: {app: dist-engine}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: dist-engine}
    - ports:
        - {port: 8000}
