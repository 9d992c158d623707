# The rules as a ConfigMap, for a Prometheus without the operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: otel-train-rules
    files: [rules.yml]
