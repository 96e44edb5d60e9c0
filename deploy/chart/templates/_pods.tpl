{{/*
The pods and volumes of a StatefulSet. It takes the chart's context, with a "role":

  shard     the only process of its shard
  member    one of two, pod i and pod i + shards
  replica   a read-only copy of shard i modulo shards
*/}}
{{- define "embank.pods" }}
{{- $name := include "embank.name" . }}
{{- $standby := include "embank.standby" . | fromYaml }}
{{- $isMember := eq .role "member" }}
{{- $hasLease := and $isMember (not $standby.arbiter) }}
{{- $arbiterSecret := and $isMember $standby.arbiterTls.secret }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.enabled }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- end }}
{{- $tag := .Values.image.tag | default (print .Chart.AppVersion (ternary "-cuda" "" .Values.gpu.enabled)) }}
  template:
    metadata:
      labels: {{- include "embank.labels" . | nindent 8 }}
        {{- if eq .role "replica" }}
        app.kubernetes.io/component: replica
        {{- end }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      # Or a Service could set a variable that begins with EMBANK_, and those are flags.
      enableServiceLinks: false
      automountServiceAccountToken: {{ $hasLease }}
      {{- /* Always named: Kubernetes keeps the old account if an upgrade leaves the field out. */}}
      serviceAccountName: {{ if $hasLease }}{{ $name }}{{ else }}default{{ end }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shard
          image: {{ printf "%s:%s" .Values.image.repository $tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- if eq .role "shard" }}
          command: [embank-server]
          {{- else }}
          command: [/bin/sh, -c, {{ include "embank.start" . | quote }}, embank-server]
          {{- end }}
          args:
            - --shards={{ .Values.shards }}
            - --listen=0.0.0.0:7070
            - --health-listen=0.0.0.0:7069
            - --metrics-listen=0.0.0.0:9470
            - --device={{ ternary "cuda:0" "cpu" .Values.gpu.enabled }}
            - --threads={{ .Values.threads }}
            - {{ print "--memory-limit=" .Values.memoryLimit | quote }}
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.persistence.enabled }}
            - --data-dir=/data/shard
            {{- if .Values.persistence.fsync }}
            - --fsync
            {{- end }}
            {{- end }}
            {{- if .Values.auth.enabled }}
            - --token-file=/etc/embank/tokens/token
            {{- if .Values.auth.readToken }}
            - --read-token-file=/etc/embank/tokens/read-token
            {{- end }}
            {{- end }}
            {{- if .Values.tls.secret }}
            - --tls-cert=/etc/embank/tls/tls.crt
            - --tls-key=/etc/embank/tls/tls.key
            {{- end }}
            {{- if .Values.tls.mutual }}
            - --tls-client-ca=/etc/embank/tls/ca.crt
            {{- end }}
            {{- if and .Values.tls.secret (or .Values.tls.trustCa (ne .role "shard")) }}
            - --peer-ca=/etc/embank/tls/ca.crt
            {{- end }}
            {{- if $isMember }}
            - {{ print "--arbiter=" (include "embank.arbiter" .) | quote }}
            - --alone={{ $standby.alone }}
            - --failover-after={{ $standby.failoverAfter }}
            {{- end }}
            {{- if $arbiterSecret }}
            - --arbiter-ca=/etc/embank/arbiter/ca.crt
            {{- if $standby.arbiterTls.mutual }}
            - --arbiter-cert=/etc/embank/arbiter/tls.crt
            - --arbiter-key=/etc/embank/arbiter/tls.key
            {{- end }}
            {{- end }}
            {{- if eq .role "replica" }}
            - --max-lag={{ .Values.maxLag | default 5 }}
            {{- end }}
            {{- if .Values.insecure }}
            - --insecure
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: {{ eq .role "shard" | ternary "EMBANK_SHARD" "POD_INDEX" }}
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: health, containerPort: 7069}
            - {name: metrics, containerPort: 9470}
          # Kubernetes' gRPC probes cannot use TLS, so they have a port that serves nothing else.
          startupProbe:
            grpc: {port: 7069}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: {{ div .Values.recoverySeconds 2 }}
          readinessProbe:
            grpc: {port: 7069}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            {{- if eq .role "shard" }}
            grpc: {port: 7069}
            {{- else }}
            # A follower that is behind is not ready, but a restart would only set it back.
            httpGet: {port: 9470, path: /metrics}
            {{- end }}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.persistence.enabled }}
            - {name: data, mountPath: /data}
            {{- end }}
            {{- if .Values.auth.enabled }}
            - {name: tokens, mountPath: /etc/embank/tokens, readOnly: true}
            {{- end }}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/embank/tls, readOnly: true}
            {{- end }}
            {{- if $arbiterSecret }}
            - {name: arbiter, mountPath: /etc/embank/arbiter, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}} # The image's home, for compiled kernels.
        {{- if .Values.auth.enabled }}
        - name: tokens
          secret: {secretName: {{ include "embank.tokens" . | quote }}, defaultMode: 288} # 0440
        {{- end }}
        {{- if .Values.tls.secret }}
        - name: tls
          secret: {secretName: {{ .Values.tls.secret | quote }}, defaultMode: 288}
        {{- end }}
        {{- if $arbiterSecret }}
        - name: arbiter
          secret: {secretName: {{ quote $arbiterSecret }}, defaultMode: 288}
        {{- end }}
      {{- if and .Values.gpu.enabled .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ .Values.gpu.runtimeClassName | quote }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{- toYaml .Values.image.pullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      affinity: {{- include "embank.affinity" . | nindent 8 }}
  {{- if .Values.persistence.enabled }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.persistence.size | quote }}}
  {{- end }}
{{- end }}

{{/* Kubernetes does no arithmetic on a pod's index, so a shell works out the flags that need it. */}}
{{- define "embank.start" -}}
{{- $name := include "embank.name" . -}}
{{- $domain := include "embank.domain" . -}}
{{- $shards := int .Values.shards -}}
shard=$((POD_INDEX % {{ $shards }})); exec embank-server --shard=$shard
{{- if eq .role "member" }} --advertise={{ $name }}-$POD_INDEX.{{ $domain }}
{{- "" }} --peer={{ $name }}-$(((POD_INDEX + {{ $shards }}) % {{ mul 2 $shards }})).{{ $domain }}
{{- else }} --advertise={{ include "embank.replicaName" . }}-$POD_INDEX.{{ $domain }}
{{- "" }} --replica-of={{ $name }}-$shard.{{ $domain }}
{{- if include "embank.arbiter" . }},{{ $name }}-$((shard + {{ $shards }})).{{ $domain }}{{ end }}
{{- end }} "$@"
{{- end -}}

{{/*
The user's affinity, with one more term. Pods of one StatefulSet have no label that could pair
them by shard, so each member avoids all the others. Replicas prefer to avoid each other.
*/}}
{{- define "embank.affinity" -}}
{{- $affinity := deepCopy .Values.affinity -}}
{{- if ne .role "shard" -}}
{{- $isMember := eq .role "member" -}}
{{- $selector := include (ternary "embank.memberSelector" "embank.replicaSelector" $isMember) . | fromYaml -}}
{{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $selector -}}
{{- $key := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- if or (not $isMember) (eq (include "embank.standby" . | fromYaml).antiAffinity "preferred") -}}
{{- $key = "preferredDuringSchedulingIgnoredDuringExecution" -}}
{{- $term = dict "weight" 100 "podAffinityTerm" $term -}}
{{- end -}}
{{- $apart := $affinity.podAntiAffinity | default dict -}}
{{- $_ := set $apart $key (append (get $apart $key | default list) $term) -}}
{{- $_ = set $affinity "podAntiAffinity" $apart -}}
{{- end -}}
{{- toYaml $affinity -}}
{{- end -}}
