# For trainers' envFrom.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "embank.name" . }}-addresses
  labels: {{- include "embank.labels" . | nindent 4 }}
data:
  EMBANK_ADDRESSES: {{ include "embank.addresses" (list . (include "embank.name" .) (include "embank.members" . | int | until)) | quote }}
