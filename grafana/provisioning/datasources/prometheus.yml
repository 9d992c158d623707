# Leave this file out if Grafana has a Prometheus data source already.
apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus # the alert rules name it
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL # from Grafana's environment, such as http://127.0.0.1:9090
    jsonData:
      timeInterval: 15s # the scrape interval
