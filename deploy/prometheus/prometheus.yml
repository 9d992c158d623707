# For one machine, on which Alertmanager runs too.
global:
  scrape_interval: 15s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: training
    static_configs:
      - targets: ["127.0.0.1:9464"]
