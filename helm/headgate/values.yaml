# Secrets are given by name only: the chart creates none.

image:
  # A released chart names its own image here. From a checkout, say where you pushed the one that you built.
  repository: headgate
  # Empty means the chart's appVersion.
  tag: ""
  # Such as sha256:0123…. If set, it decides which image runs.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# More than one needs a shared store: set store.url or valkey.enabled.
replicas: 1

# Rule files by name, each a mapping or its text. Changes apply without a restart.
# In a mapping, quote text that looks like a number or a flag, such as "404" or "NO".
#   api.yaml:
#     domain: api
#     descriptors:
#       - {key: user, rate_limit: {requests_per_unit: 100, unit: minute}}
rules: {}
# Or a ConfigMap of your own, with one rule file a key.
existingRulesConfigMap: ""
# More ConfigMaps of rule files, one for each team, with the domains that only it may name. `*` is any text.
# With any, a team's bad file costs no other team anything.
#   - {name: shop-rules, domains: [shop, "shop-*"]}
teamRulesConfigMaps: []
# Entries that set Headgate's own fields on rules that something else writes, or the text of an overlay file.
overlay: []

store:
  # Such as valkey://host:6379 or valkey-cluster://a:6379,b:6379. Empty means the volume or the Valkey below, or else memory.
  # It must not hold a password. Rules with `client_keys` or `ledger` are refused on memory.
  url: ""
  passwordSecret: {name: "", key: password}
  # The answer while the store gives none: error, allow, deny or local.
  onFailure: error
  tls:
    # For a rediss:// URL: a Secret with ca.crt, if the system's roots will not do.
    secret: ""
    # Also present that Secret's tls.crt and tls.key.
    clientCertificate: false

# One pod and no Valkey. It keeps records, ledgers and long windows' counts in an SQLite file on a volume.
# Nothing answers while that pod is replaced.
persistence:
  enabled: false
  size: 2Gi
  # Empty means the cluster's default. SQLite needs a disk, and not a network file system.
  storageClass: ""
  # This keeps a second pod off the volume. Use ReadWriteOnce if the storage class has no CSI driver.
  accessMode: ReadWriteOncePod
  # A PersistentVolumeClaim of your own, instead of the chart's.
  existingClaim: ""

# One Valkey, with no replica. A network policy lets only Headgate reach it.
# It demands store.passwordSecret, if set, and its image must then have `sh`.
valkey:
  enabled: false
  image: valkey/valkey:9
  # When it is full, calls get store.onFailure. Keep this well under the memory limit.
  maxMemory: 256mb
  # Without a volume, a restart forgets every count, and rules with `client_keys` or `ledger` are refused.
  persistence:
    enabled: true
    size: 2Gi
    # Empty means the cluster's default.
    storageClass: ""
    # A PersistentVolumeClaim of your own, instead of the chart's.
    existingClaim: ""
  resources:
    requests: {cpu: 100m, memory: 384Mi}
    limits: {memory: 384Mi}

grpcTls:
  # A Secret with tls.crt and tls.key. A renewed certificate applies without a restart.
  secret: ""
  # Admit only clients with a certificate from that Secret's ca.crt.
  requireClientCertificate: false

httpTls:
  # A Secret with tls.crt and tls.key. A renewed certificate applies without a restart.
  secret: ""
  # Ask clients for a certificate from that Secret's ca.crt. `callers` can know them by it. Without `callers`, a
  # client that has none gets only the health checks.
  askForClientCertificate: false

# Who may do what. Changes apply without a restart. With none, anyone who can connect may ask for decisions.
#   - {name: envoy, certificate: envoy.mesh.example, domains: ["*"], may: [check]}
callers: []
# Or a ConfigMap of your own, with the key callers.yaml.
existingCallersConfigMap: ""

# A token that may reset counters, and read and change client records, in every domain.
adminTokenSecret: {name: "", key: token}

# Where to post events. It needs both.
webhook:
  url: ""
  # The key that signs them: `whsec_`, and then base64.
  secret: {name: "", key: secret}

# Networks whose forwarding headers the gate believes, such as your ingress controller's.
trustedProxies: []

# On SIGTERM a pod keeps serving for the delay, then has the timeout to finish its calls.
# terminationGracePeriodSeconds follows from the two.
drain:
  delaySeconds: 5
  timeoutSeconds: 10

# Any other setting, by the name of its variable.
env:
  LOG_LEVEL: info
  # Without a CPU limit, Headgate would start a thread for every core of the node.
  HEADGATE_THREADS: 2
envFrom: []

resources:
  requests: {cpu: 250m, memory: 128Mi}
  # No CPU limit: a throttled pod misses Envoy's 20 ms deadline.
  limits: {memory: 1Gi}

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  targetCPUUtilizationPercentage: 70

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# For Headgate's own ports.
networkPolicy:
  enabled: false
  # NetworkPolicy peers that may call Headgate. The default is the release's namespace.
  from:
    - podSelector: {}
  # Peers that may reach the metrics port, and no other. Empty means those of `from`.
  metricsFrom: []

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# The alerts, for the Prometheus Operator.
prometheusRule:
  enabled: false
  labels: {}
  # Label matchers that find this release's metrics, such as 'job="headgate"'. Empty means the ServiceMonitor's.
  selector: ""

# A ConfigMap with the Grafana dashboard, labelled for Grafana's sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}

# These five are for Headgate's pod, and not for Valkey's.
serviceAccountName: ""
sidecars: []
extraVolumes: []
extraVolumeMounts: []
# One without a labelSelector spreads this release's pods.
#   - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}
topologySpreadConstraints: []

# Takes the place of "headgate" in the objects' names and in the label app.kubernetes.io/name.
nameOverride: ""
# The whole of the name that the objects' names start with.
fullnameOverride: ""
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
# Empty means that replicas prefer different nodes.
affinity: {}
