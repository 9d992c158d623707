apiVersion: 1
providers:
  - name: otel-train
    folder: Training
    type: file
    options:
      # Copy or mount grafana/dashboards here.
      path: /etc/grafana/dashboards/otel-train
