# stateless: a Deployment, over whose Pods clients balance. It keeps nothing but the weights of `load`.
# training: a StatefulSet. Each Pod is a server of its own, with a volume for its checkpoints.
mode: stateless

# With autoscaling, the least.
replicas: 1

image:
  # Required: where you have pushed the image that the Dockerfile builds.
  repository: ""
  # By default the chart's appVersion. TAG@sha256:DIGEST pins it.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The names of Secrets in the release's namespace. Clients must authenticate, by a token, a
# certificate or both, unless allowUnauthenticated is set. TLS is needed unless allowPlainText is set.
auth:
  # With the key `token`.
  tokenSecret: ""
  # With `tls.crt` and `tls.key`. It turns TLS on.
  tlsSecret: ""
  # With `ca.crt`, which must have signed each client's certificate.
  clientCaSecret: ""
  allowUnauthenticated: false
  # For a mesh that has TLS of its own, or a network that you trust with the token and the tensors.
  allowPlainText: false

# For each Pod. 0 serves on the CPU.
gpus:
  count: 1
  resourceName: nvidia.com/gpu

# The server sizes its budgets by the memory limit, and its threads by the CPU limit, or without one
# by the node's cores.
resources:
  requests:
    cpu: "2"
  limits:
    memory: 16Gi

# Frozen weights, which each Pod loads as it starts.
load:
  # Any source of a Pod's volume, such as {persistentVolumeClaim: {claimName: weights}}.
  volume: {}
  # Paths in it, as FILE.safetensors or FILE.safetensors:TENSOR.
  files: []

# More of lossd's flags, such as --log_level=debug. They come last, so they win.
extraArgs: []

# Stateless mode only.
autoscaling:
  enabled: false
  maxReplicas: 8
  # Those of a HorizontalPodAutoscaler.
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 70

# Training mode only: each Pod's volume. An upgrade cannot change these.
storage:
  size: 100Gi
  # By default the cluster's.
  className: ""

# A Pod's grace period is the one of these that applies, and 30 seconds for its open requests.
shutdown:
  # Stateless mode: how long it serves on, while clients learn that it is going.
  delaySeconds: 10
  # Training mode: the longest that the last checkpoint may take.
  checkpointSeconds: 300

disruptionBudget:
  # A number or a percentage. 0 keeps a node's drain from evicting any Pod.
  maxUnavailable: 1

# Lets in only these peers, as in a NetworkPolicy's `from`, and lets nothing out. An empty list
# admits nobody.
networkPolicy:
  enabled: true
  # To the gRPC port. By default, the release's namespace.
  clients:
    - podSelector: {}
  # To the plain port, for the metrics.
  scrapers:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

# A PodMonitor and the alert rules, for the Prometheus Operator.
monitoring:
  enabled: false
  # Those by which your Prometheus selects them.
  labels: {}

# As in a Pod.
podAnnotations: {}
podLabels: {}
affinity: {}
nodeSelector: {}
priorityClassName: ""
runtimeClassName: ""
serviceAccountName: ""
tolerations: []
topologySpreadConstraints: []
