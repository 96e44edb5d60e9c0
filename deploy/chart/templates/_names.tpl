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

{{/* What follows a pod's name in its address. */}}
{{- define "embank.domain" -}}
{{ include "embank.name" . }}.{{ .Release.Namespace }}.svc:7070
{{- end -}}

{{/* Takes the context, a StatefulSet's name, and its pods' numbers. */}}
{{- define "embank.addresses" -}}
{{- range $place, $pod := index . 2 -}}
{{ if $place }},{{ end }}{{ index $ 1 }}-{{ $pod }}.{{ include "embank.domain" (first $) }}
{{- end -}}
{{- end -}}

{{/* `helm upgrade --reuse-values` leaves out the defaults that the last chart lacked. */}}
{{- define "embank.standby" -}}
{{- $defaults := dict "alone" "continue" "failoverAfter" 1.5 "arbiterTls" (dict "secret" "") -}}
{{- merge (deepCopy (.Values.standby | default dict)) $defaults | toYaml -}}
{{- end -}}

{{/* Empty without standbys. */}}
{{- define "embank.arbiter" -}}
{{- $standby := include "embank.standby" . | fromYaml -}}
{{- if $standby.enabled -}}
{{- $standby.arbiter | default (printf "kubernetes://%s/%s" .Release.Namespace (include "embank.name" .)) -}}
{{- end -}}
{{- end -}}

{{- define "embank.members" -}}
{{- mul .Values.shards (include "embank.arbiter" . | empty | ternary 1 2) -}}
{{- end -}}

{{- define "embank.memberSelector" -}}
matchLabels: {{- include "embank.selector" . | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: NotIn, values: [replica]}
{{- end -}}

{{- define "embank.replicaName" -}}
{{- include "embank.name" . | trunc 44 | trimSuffix "-" -}}-replica
{{- end -}}

{{- define "embank.replicaSelector" -}}
matchLabels: {{- include "embank.selector" . | nindent 2 }}
  app.kubernetes.io/component: replica
{{- end -}}
