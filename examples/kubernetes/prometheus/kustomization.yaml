# Prometheus without the operator: kubectl apply -k examples/kubernetes/prometheus
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: monitoring
resources: [server.yaml, ../../../deploy/prometheus]
configMapGenerator:
  - name: otel-train-prometheus
    files: [prometheus.yml]
