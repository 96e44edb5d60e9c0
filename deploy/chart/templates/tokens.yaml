{{- if and .Values.auth.enabled (not .Values.auth.existingSecret) }}
{{- /* An upgrade keeps the tokens that running trainers hold. */}}
{{- $before := lookup "v1" "Secret" .Release.Namespace (include "embank.tokens" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "embank.tokens" . }}
  labels: {{- include "embank.labels" . | nindent 4 }}
data:
  {{- range $key := list "token" "read-token" }}
  {{ $key }}: {{ dig "data" $key (randAlphaNum 48 | b64enc) $before | quote }}
  {{- end }}
{{- end }}
