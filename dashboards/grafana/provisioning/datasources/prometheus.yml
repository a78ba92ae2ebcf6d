apiVersion: 1
datasources:
  - name: Prometheus
    uid: raytrain
    type: prometheus
    access: proxy
    url: $RAYTRAIN_PROMETHEUS
    basicAuth: true
    basicAuthUser: admin
    secureJsonData:
      basicAuthPassword: $GF_SECURITY_ADMIN_PASSWORD
    isDefault: true
    jsonData: {timeInterval: 5s}
