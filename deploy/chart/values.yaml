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

# A second member for each shard, which takes over if the first fails: see docs/standbys.md.
standby:
  enabled: false
  arbiter: "" # etcd://HOST:PORT,.../PREFIX. Empty uses a Lease for each shard.
  arbiterTls:
    secret: "" # Reach etcd by TLS, and trust this Secret's ca.crt.
    mutual: false # Show etcd the Secret's tls.crt and tls.key.
  alone: continue # What a leader does with changes while it has no standby: continue or wait.
  failoverAfter: 1.5 # Seconds.
  # "required" gives every member a node of its own. "preferred" may put a shard's two on one.
  antiAffinity: required

replicas: 0 # Read-only copies of each shard.
maxLag: 5 # A replica refuses lookups when it is so many seconds behind.

auth:
  enabled: true
  # A Secret with the keys "token" and, if readToken, "read-token". Empty makes random ones.
  existingSecret: ""
  readToken: true

tls:
  # A Secret with the keys tls.crt and tls.key, for the name *.RELEASE.NAMESPACE.svc. Standbys and
  # replicas also need its ca.crt, to check the leader.
  secret: ""
  # Admit only clients whose certificate the Secret's ca.crt has signed.
  mutual: false
  # Let shards check other shards against the Secret's ca.crt, which `embank reshard` needs.
  trustCa: false

# Allows a cluster with neither tokens nor mutual TLS.
insecure: false

logFormat: json
extraArgs: []

# The longest that a pod may take to recover or copy its shard, and to drain and take its last
# snapshot.
recoverySeconds: 1800
terminationGracePeriodSeconds: 120

disruptionBudget:
  enabled: true
  # Training waits while any shard is away. 0 forbids evictions. With standbys it is 0 or 1.
  maxUnavailable: 1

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
