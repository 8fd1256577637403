apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../common, prefill.yaml, decode.yaml, router.yaml, network-policy.yaml]
images:
  - {name: dist-engine, newName: dist-engine, newTag: latest}  # where you pushed the image
configMapGenerator:
  - {name: dist-engine, files: [config.yaml]}
