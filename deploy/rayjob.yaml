# Runs deploy/job/main.py, which is in the image, on the cluster of raycluster.yaml.
# Validated against the schema of KubeRay 1.7.0, but not run on Kubernetes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raykg-job
spec:
  # As it stands, four trainers share a small generated graph. For yours, add --store URI and set --trainers.
  entrypoint: python /app/main.py --trainers 4 --gpu --loader-role loader
  clusterSelector:
    ray.io/cluster: raykg
