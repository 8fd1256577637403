apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../common, ray-job.yaml]
images:
  - {name: dist-engine, newName: dist-engine, newTag: latest}  # where you pushed the image
