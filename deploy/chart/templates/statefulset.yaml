{{- $name := include "embank.name" . }}
{{- if and .Values.tls.mutual (not .Values.tls.secret) }}
{{- fail "tls.mutual needs tls.secret" }}
{{- end }}
{{- if not (or .Values.auth.enabled .Values.tls.mutual .Values.insecure) }}
{{- fail "anyone could read and change the tables: set auth.enabled or tls.mutual, or insecure to allow that" }}
{{- end }}
{{- $before := dig "metadata" "annotations" "embank/shards" "" (lookup "apps/v1" "StatefulSet" .Release.Namespace $name) }}
{{- if and $before (ne (int $before) (int .Values.shards)) }}
{{- fail (printf "shards is %d, but the rows are spread over %s: run `embank save`, install a new release and run `embank load`" (int .Values.shards) $before) }}
{{- end }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.enabled }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- end }}
{{- $tag := .Values.image.tag | default (print .Chart.AppVersion (ternary "-cuda" "" .Values.gpu.enabled)) }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "embank.labels" . | nindent 4 }}
  annotations:
    embank/shards: {{ .Values.shards | quote }}
spec:
  replicas: {{ .Values.shards }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "embank.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "embank.labels" . | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      # Or a Service could set a variable that begins with EMBANK_, and those are flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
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
          command: [embank-server]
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
            {{- if .Values.insecure }}
            - --insecure
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: EMBANK_SHARD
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
            grpc: {port: 7069}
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
      {{- if and .Values.gpu.enabled .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ .Values.gpu.runtimeClassName | quote }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{- toYaml .Values.image.pullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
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
