# See docs/guides/deploy-a-cluster.md. No value is a secret: credentials come from Secrets that you make.

# Required: what you built from the Containerfile, best as NAME@sha256:DIGEST.
image: ""
imagePullSecrets: []

# Whom the brokers trust, for good: a simulated root, or Intel's. See simulation.yaml.
simulation: false

clusterDomain: cluster.local
ipFamily: IPv4
logFormat: json
# Where traces go, by OTLP over gRPC. Pods also need an `egress` rule that reaches it.
otlpEndpoint: ""

# For pods whose jail is bubblewrap. The runtime's default profiles forbid its namespaces and mounts.
bubblewrap:
  # A file in each node's /var/lib/kubelet/seccomp (install manifests/helm/seccomp.json), or Unconfined.
  seccompProfile: strongroom.json
  # A profile that is loaded on each node, Unconfined, or "" if the nodes have no AppArmor.
  appArmorProfile: Unconfined

broker:
  # broker.toml, but for `listen` and `drain_seconds`. While `bases` is empty, the chart makes a
  # setup pod in place of brokers and workers. For `sealed`, see sealed.yaml.
  settings:
    hosts: []
    bases: []
  # Each of these Secrets is mounted at /secrets/NAME, for `settings` to point into.
  secrets: []
  # Under file custody only: a Secret with the key master-keys.json.
  masterKeysSecret: ""
  # For a simulated sealed broker only: a Secret with the key simulation.json.
  simulationSecret: ""
  # For a sealed broker on SGX only: the EPC that each pod asks for, which is the enclave's size.
  # This fits the default `sealed.memory`. The device plugin and AESM are as under `worker`.
  enclaveMemory: 16Gi
  # For a sealed broker only: the image from which its release was built. Setup prints it.
  releaseImage: ""
  # A Secret whose keys become variables, like HTTPS_PROXY.
  envSecret: ""
  # NetworkPolicy rules. They must reach PostgreSQL, S3, custody and the gateway's destinations.
  egress: []
  service:
    type: ClusterIP
    annotations: {}
  jail: bubblewrap
  # Runs `strongroom upgrade` before each broker starts. Set it for one rollout only.
  upgradeDatabase: false
  drainSeconds: 300
  replicas: 2
  maxUnavailable: 1
  autoscaling:
    enabled: false
    maxReplicas: 6
    cpuPercent: 70
  # The most that images and uploads may take of the node's disk.
  scratch: 20Gi
  resources:
    requests: {cpu: "1", memory: 2Gi}
    # The first agent with a sandbox takes 5 GiB to build.
    limits: {memory: 8Gi}
  serviceAccountAnnotations: {}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  # Ordinary brokers hold the keys, so they keep off the nodes whose root user nobody trusts.
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: intel.feature.node.kubernetes.io/sgx, operator: DoesNotExist}
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          namespaceSelector: {}
          labelSelector:
            matchLabels: {app.kubernetes.io/name: strongroom, app.kubernetes.io/component: worker}

worker:
  # A Secret with the key `token`: a reusable invitation for the worker role.
  tokenSecret: strongroom-worker
  envSecret: ""
  # NetworkPolicy rules, beyond brokers and DNS.
  egress: []
  backend: sgx
  jail: bubblewrap
  # What kind of runtime the class names, if it is kata or gvisor. See kata.yaml and gvisor.yaml.
  sandbox: ""
  runtimeClassName: ""
  slots: 4
  # For all of one worker's enclaves. Under sgx, the pod also asks for this much EPC.
  # There an agent with the default memory takes 4Gi, and sessions may have three quarters.
  enclaveMemory: 8Gi
  # The resources that the nodes' SGX device plugin offers. These are Intel's. See docs/guides/run-on-sgx.md.
  sgx:
    epcResource: sgx.intel.com/epc
    # What that resource counts: bytes or MiB.
    epcUnit: bytes
    # Either is "" if the plugin has no such resource, and gives the device along with the EPC.
    enclaveResource: sgx.intel.com/enclave
    provisionResource: sgx.intel.com/provision
  # With no image, quotes come from the node's own AESM. With one, from a container in each pod.
  aesmd:
    # The node's folder that has aesm.socket.
    hostPath: /var/run/aesmd
    image: ""
    # A ConfigMap with the keys aesmd.conf and sgx_default_qcnl.conf.
    configMap: ""
    resources:
      requests: {cpu: 10m, memory: 64Mi}
      limits: {memory: 256Mi}
  drainSeconds: 300
  replicas: 2
  maxUnavailable: 1
  autoscaling:
    enabled: false
    maxReplicas: 20
    cpuPercent: 70
    # Also add a worker for each this many waiting runs. It needs a metrics adapter. 0 is off.
    waitingRuns: 0
  scratch: 20Gi
  resources:
    requests: {cpu: "2", memory: 9Gi}
    limits: {memory: 9Gi}
  serviceAccountAnnotations: {}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Peers, as in a NetworkPolicy. An empty list admits nobody.
networkPolicy:
  clients: []
  monitors: []
  dns:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: kube-system}
      podSelector:
        matchLabels: {k8s-app: kube-dns}
