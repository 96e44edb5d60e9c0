# Fixed for the life of the data: see "Changing the shard count" in docs/operations.md.
shards: 2

image:
  repository: embank
  tag: "" # The chart's appVersion, followed by "-cuda" if gpu.enabled.
  pullPolicy: IfNotPresent
  pullSecrets: []

threads: 2
# For tables: a size, or a share of the container's memory limit or of the GPU. What these defaults
# leave is enough for 43 trainers: see "Memory" in docs/operations.md.
memoryLimit: 80%
resources:
  requests: {cpu: "2", memory: 4Gi}
  limits: {memory: 4Gi}

gpu:
  enabled: false # One GPU for each shard.
  resource: nvidia.com/gpu
  runtimeClassName: ""

persistence:
  enabled: true # Without it, a shard that restarts has lost its rows.
  size: 20Gi
  storageClass: ""
  fsync: false

auth:
  enabled: true
  # A Secret with the keys "token" and, if readToken, "read-token". Empty makes random ones.
  existingSecret: ""
  readToken: true

tls:
  # A Secret with the keys tls.crt and tls.key, for the name *.RELEASE.NAMESPACE.svc.
  secret: ""
  # Admit only clients whose certificate the Secret's ca.crt has signed.
  mutual: false

# Allows a cluster with neither tokens nor mutual TLS.
insecure: false

logFormat: json
extraArgs: []

# The longest that a shard may take to recover, and to drain and take its last snapshot.
recoverySeconds: 1800
terminationGracePeriodSeconds: 120

disruptionBudget:
  enabled: true
  maxUnavailable: 1 # Training waits while any shard is away. 0 forbids evictions.

monitoring:
  serviceMonitor: false # This and the next need the Prometheus operator.
  rules: false
  dashboard: false # A ConfigMap for Grafana's dashboard sidecar.
  interval: 15s
  labels: {} # Those by which your Prometheus selects monitors and rules.

podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
