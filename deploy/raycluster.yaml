# CPU loader nodes beside GPU trainer nodes, sized for 600M triples on 16 shards; see docs/scaling.md.
# Validated against the schema of KubeRay 1.7.0, but not run on Kubernetes.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raykg
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token # needs Ray 2.52. KubeRay makes the token, and keeps it in a Secret named after the cluster
  headGroupSpec:
    rayStartParams:
      # Only Ray and the job's driver run here. A loader actor asks for no CPU, so its label selector keeps it away.
      num-cpus: "0"
      object-store-memory: "2000000000"
    template:
      spec:
        containers:
          - name: ray
            image: raykg:0.3.0 # built from deploy/Dockerfile; add your registry
            resources:
              # Enough for a driver that opens a store. One that reads the graph itself holds all of it.
              requests: { cpu: "2", memory: 8Gi }
              limits: { cpu: "2", memory: 8Gi }
  workerGroupSpecs:
    - groupName: loaders
      replicas: 3 # two can hold all 16 actors, so one may be lost
      minReplicas: 3
      maxReplicas: 3
      labels:
        role: loader
      rayStartParams:
        # What actors may reserve. Each asks for 210 MB and its partitions, here 900 MB: 8.9 GB for eight.
        memory: "10000000000"
        # Replies that trainers have yet to use up: at most a ring, 537 MB, for each of the eight.
        object-store-memory: "4500000000"
      template:
        spec:
          containers:
            - name: ray
              image: raykg:0.3.0
              resources:
                # Those 14 GB, 1.1 GB of sharding tables, and Ray's own processes. Filtered negatives need more.
                requests: { cpu: "8", memory: 20Gi }
                limits: { cpu: "8", memory: 20Gi }
    - groupName: trainers
      replicas: 4
      minReplicas: 4
      maxReplicas: 4
      labels:
        role: trainer
      rayStartParams:
        # Replies arrive here before they are copied into the rings: at most a ring for each of four trainers.
        object-store-memory: "4000000000"
      template:
        spec:
          containers:
            - name: ray
              image: raykg:0.3.0
              resources:
                # The object store, four rings of at most 1 GiB, and 24 GiB for the trainers themselves.
                # A ring counts against this limit, but not against /dev/shm.
                requests: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "4" }
                limits: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "4" }
