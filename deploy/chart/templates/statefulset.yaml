{{- $name := include "embank.name" . }}
{{- if and .Values.tls.mutual (not .Values.tls.secret) }}
{{- fail "tls.mutual needs tls.secret" }}
{{- end }}
{{- if not (or .Values.auth.enabled .Values.tls.mutual .Values.insecure) }}
{{- fail "anyone could read and change the tables: set auth.enabled or tls.mutual, or insecure to allow that" }}
{{- end }}
{{- $running := dig "metadata" "annotations" dict (lookup "apps/v1" "StatefulSet" .Release.Namespace $name) }}
{{- $before := get $running "embank/shards" }}
{{- if and $before (ne (int $before) (int .Values.shards)) }}
{{- fail (printf "shards is %d, but the rows are spread over %s: install a second release and run `embank reshard`: see \"Changing the shard count\" in docs/operations.md" (int .Values.shards) $before) }}
{{- end }}
{{- $arbiter := include "embank.arbiter" . }}
{{- $arbiterBefore := get $running "embank/arbiter" }}
{{- if and $arbiterBefore (ne $arbiterBefore $arbiter) }}
{{- fail (printf "the members run with the arbiter %s, and pushes could be lost if standby.enabled or standby.arbiter changed under them: see \"Standbys and replicas\" in docs/operations.md" $arbiterBefore) }}
{{- end }}
{{- if and (or $arbiter .Values.replicas) (not .Values.persistence.enabled) }}
{{- fail "standby.enabled and replicas need persistence.enabled" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "embank.labels" . | nindent 4 }}
  annotations:
    embank/shards: {{ .Values.shards | quote }}
    {{- with $arbiter }}
    embank/arbiter: {{ quote . }}
    {{- end }}
spec:
  {{- /* With both members in one StatefulSet, an upgrade restarts one and waits until it is in sync. */}}
  replicas: {{ include "embank.members" . }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "embank.selector" . | nindent 6 }}
  {{- include "embank.pods" (merge (dict "role" (empty $arbiter | ternary "shard" "member")) .) }}
