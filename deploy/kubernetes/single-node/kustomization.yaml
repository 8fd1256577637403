apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../common, deployment.yaml, service.yaml, disruption-budget.yaml]
images:
  - {name: dist-engine, newName: dist-engine, newTag: latest}  # where you pushed the image
configMapGenerator:
  - {name: dist-engine, files: [config.yaml]}
