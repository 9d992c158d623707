apiVersion: v2
name: otel-train
description: Scraping, alerts, dashboards and sidecar injection for machine-learning training jobs
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0" # native sidecars
