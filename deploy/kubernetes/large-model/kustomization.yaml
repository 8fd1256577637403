# The model cache, with room for the 690 GB of the model that the multi-node manifests name.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../common]
patches:
  - target: {kind: PersistentVolumeClaim}
    patch: |
      - {op: replace, path: /spec/resources/requests/storage, value: 1Ti}
