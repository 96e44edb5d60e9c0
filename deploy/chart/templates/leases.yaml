{{- $standby := include "embank.standby" . | fromYaml }}
{{- if and $standby.arbiterTls.mutual (not $standby.arbiterTls.secret) }}
{{- fail "standby.arbiterTls.mutual needs standby.arbiterTls.secret" }}
{{- end }}
{{- if and $standby.arbiterTls.secret (not $standby.arbiter) }}
{{- fail "standby.arbiterTls is for etcd, so it needs standby.arbiter" }}
{{- end }}
{{- if and $standby.enabled (not $standby.arbiter) }}
{{- $name := include "embank.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "embank.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- include "embank.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    # With names, `create` allows no POST: only an update that brings back a deleted Lease.
    verbs: [get, update, create]
    resourceNames:
      {{- range until (int .Values.shards) }}
      - {{ $name }}-{{ . }}
      {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "embank.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ quote .Release.Namespace }}}
{{- range until (int .Values.shards) }}
---
# Members keep their record in an annotation, which upgrades leave alone. It goes with the release.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ $name }}-{{ . }}
  labels: {{- include "embank.labels" $ | nindent 4 }}
{{- end }}
{{- end }}
