apiVersion: 1
datasources:
  - name: Prometheus
    uid: raytrain
    type: prometheus
    access: proxy
    url: $RAYTRAIN_PROMETHEUS
    isDefault: true
    jsonData: {timeInterval: 5s}
