# The ConfigMap's name ends in a hash of config.yaml. This puts that name into the pods, so that a change rolls out.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - {kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/leaderTemplate/spec/volumes/configMap/name}
      - {kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/workerTemplate/spec/volumes/configMap/name}
