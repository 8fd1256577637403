apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../single-node, autoscaler.yaml]
patches:
  - path: affinity.yaml
