{{- if .Values.disruptionBudget.enabled }}
{{- if and (include "embank.arbiter" .) (gt (int .Values.disruptionBudget.maxUnavailable) 1) }}
{{- fail (printf "disruptionBudget.maxUnavailable is %d, but with standby.enabled must be 0 or 1, or both members of a shard could be evicted" (int .Values.disruptionBudget.maxUnavailable)) }}
{{- end }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "embank.name" . }}
  labels: {{- include "embank.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  {{- if .Values.replicas }}
  selector: {{- include "embank.memberSelector" . | nindent 4 }}
  {{- else }}
  selector:
    matchLabels: {{- include "embank.selector" . | nindent 6 }}
  {{- end }}
{{- end }}
