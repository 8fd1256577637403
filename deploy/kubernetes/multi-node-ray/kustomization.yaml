apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../large-model, leader-worker-set.yaml, service.yaml, network-policy.yaml]
images:
  - {name: dist-engine, newName: dist-engine, newTag: latest}  # where you pushed the image
configMapGenerator:
  - {name: dist-engine, files: [config.yaml]}
configurations: [name-references.yaml]
