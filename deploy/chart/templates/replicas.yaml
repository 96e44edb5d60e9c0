{{- if .Values.replicas }}
{{- $name := include "embank.replicaName" . }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "embank.labels" . | nindent 4 }}
spec:
  replicas: {{ mul .Values.shards .Values.replicas }}
  # The members' Service, so that one certificate and one ServiceMonitor cover every pod.
  serviceName: {{ include "embank.name" . }}
  podManagementPolicy: Parallel
  selector: {{- include "embank.replicaSelector" . | nindent 4 }}
  {{- include "embank.pods" (merge (dict "role" "replica") .) }}
{{- $shards := int .Values.shards }}
{{- range $set := until (int .Values.replicas) }}
{{- $first := mul $set $shards | int }}
---
# One replica of each shard, for the envFrom of programs that only read.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-addresses-{{ $set }}
  labels: {{- include "embank.labels" $ | nindent 4 }}
data:
  EMBANK_ADDRESSES: {{ include "embank.addresses" (list $ $name (untilStep $first (add $first $shards | int) 1)) | quote }}
{{- end }}
{{- if .Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "embank.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  selector: {{- include "embank.replicaSelector" . | nindent 4 }}
{{- end }}
{{- end }}
