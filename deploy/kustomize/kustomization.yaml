# Adds the sidecar to every Job. The trainer is the Job's first container.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # A merge finds a container by its name, so the trainer has a known one while the sidecar is added.
  - target: {kind: Job, group: batch}
    patch: |
      - {op: copy, from: /spec/template/spec/containers/0/name, path: /spec/trainerName}
      - {op: replace, path: /spec/template/spec/containers/0/name, value: otel-train-trainer}
  - target: {kind: Job, group: batch}
    path: sidecar.yaml
  - target: {kind: Job, group: batch}
    patch: |
      - {op: move, from: /spec/trainerName, path: /spec/template/spec/containers/0/name}
      # Last, so that it stops before a service mesh's proxy does.
      - {op: move, from: /spec/template/spec/initContainers/0, path: /spec/template/spec/initContainers/-}
