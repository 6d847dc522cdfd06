# Trains with a sharded table on the cluster of raycluster.yaml: examples/train_sharded_plain.py, which is in the image.
# Validated against the schema of KubeRay 1.7.0, but not run on Kubernetes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raykg-train
spec:
  # As it stands, four workers learn a small generated graph, and the embeddings stay in the head's pod. For your own
  # graph, mount a volume in the head and the trainers, and add the path of its triples and --out FOLDER.
  entrypoint: python /app/examples/train_sharded_plain.py --workers 4 --shards 4 --gpu
  # The workers import the examples' shared code too.
  runtimeEnvYAML: |
    env_vars:
      PYTHONPATH: /app/examples
  clusterSelector:
    ray.io/cluster: raykg
