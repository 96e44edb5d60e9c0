{{/* A StatefulSet's name must leave room for the hash that its pods' labels add. */}}
{{- define "embank.name" -}}
{{- .Release.Name | trunc 52 | trimSuffix "-" | replace "." "-" -}}
{{- end -}}

{{- define "embank.selector" -}}
app.kubernetes.io/name: embank
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "embank.labels" -}}
{{ include "embank.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "embank.tokens" -}}
{{- .Values.auth.existingSecret | default (printf "%s-tokens" (include "embank.name" .)) -}}
{{- end -}}

{{- define "embank.addresses" -}}
{{- $name := include "embank.name" . -}}
{{- range $shard := until (int .Values.shards) -}}
{{ if $shard }},{{ end }}{{ $name }}-{{ $shard }}.{{ $name }}.{{ $.Release.Namespace }}.svc:7070
{{- end -}}
{{- end -}}
