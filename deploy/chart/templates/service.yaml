apiVersion: v1
kind: Service
metadata:
  name: {{ include "embank.name" . }}
  labels: {{- include "embank.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A shard's name must resolve while it recovers, so that trainers wait for it.
  publishNotReadyAddresses: true
  selector: {{- include "embank.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
    - {name: metrics, port: 9470, targetPort: metrics}
