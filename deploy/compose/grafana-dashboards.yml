apiVersion: 1
providers:
  - name: embank
    type: file
    options: {path: /etc/grafana/dashboards}
