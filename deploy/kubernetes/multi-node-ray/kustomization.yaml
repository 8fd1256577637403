apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../common, leader-worker-set.yaml, service.yaml, network-policy.yaml]
images:
  - {name: dist-engine, newName: dist-engine, newTag: latest}  # where you pushed the image
configMapGenerator:
  - {name: dist-engine, files: [config.yaml]}
generatorOptions:
  disableNameSuffixHash: true  # Kustomize does not find the references inside a custom resource
