# Add this job to Prometheus's configuration, beside deploy/prometheus/rules.yml.
scrape_configs:
  - job_name: training
    scrape_interval: 15s
    file_sd_configs:
      - files: [/shared/otel-train/targets/*.json]
        # A network file system does not announce new files, and the default is 5 minutes.
        refresh_interval: 5s
