"""The KubeRay manifests. To validate them, set KUBERAY_SCHEMAS to a folder of KubeRay's CRDs, plain or gzipped."""

import copy
import gzip
import os
from pathlib import Path

import jsonschema
import pytest
import yaml

import raykg

ROOT = Path(__file__).parents[2]
CLUSTER, JOB, TRAINING = (
    yaml.safe_load((ROOT / f"deploy/{name}.yaml").read_text()) for name in ("raycluster", "rayjob", "rayjob-train")
)


def strict(schema):
    """Kubernetes drops an unknown field in silence, so its schemas allow a misspelt one."""
    if "properties" in schema:
        fields = {name: strict(field) for name, field in schema["properties"].items()}
        return {**schema, "properties": fields, "additionalProperties": False}
    return {**schema, "items": strict(schema["items"])} if "items" in schema else schema


def validator_for(manifest, folder):
    path = next(folder.glob(f"ray.io_{manifest['kind'].lower()}s.yaml*"))
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    crd = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["spec"]
    versions = {f"{crd['group']}/{version['name']}": version["schema"] for version in crd["versions"]}
    return jsonschema.Draft4Validator(strict(versions[manifest["apiVersion"]]["openAPIV3Schema"]))


@pytest.mark.skipif("KUBERAY_SCHEMAS" not in os.environ, reason="set KUBERAY_SCHEMAS to a folder of KubeRay's CRDs")
def test_the_manifests_validate_strictly():
    folder = Path(os.environ["KUBERAY_SCHEMAS"])
    clusters, jobs = validator_for(CLUSTER, folder), validator_for(JOB, folder)
    clusters.validate(CLUSTER)
    jobs.validate(JOB)
    jobs.validate(TRAINING)
    # As the docs describe it: a job that brings its own cluster.
    own_cluster = {"rayClusterSpec": CLUSTER["spec"], "shutdownAfterJobFinishes": True}
    jobs.validate({**JOB, "spec": {"entrypoint": JOB["spec"]["entrypoint"], **own_cluster}})

    misspelt = copy.deepcopy(CLUSTER)
    misspelt["spec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["resources"]["limit"] = {}
    with pytest.raises(jsonschema.ValidationError, match="'limit' was unexpected"):
        clusters.validate(misspelt)


def test_the_manifests_agree_with_each_other_and_with_the_image():
    spec = CLUSTER["spec"]
    pods = [group["template"]["spec"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]
    assert {container["image"] for pod in pods for container in pod["containers"]} == {f"raykg:{raykg.__version__}"}
    assert f"ray=={spec['rayVersion']}" in (ROOT / "constraints.txt").read_text().splitlines()
    assert spec["authOptions"] == {"mode": "token"}
    assert JOB["spec"]["clusterSelector"] == {"ray.io/cluster": CLUSTER["metadata"]["name"]}
    words = JOB["spec"]["entrypoint"].split()
    assert {"role": words[words.index("--loader-role") + 1]} in [group["labels"] for group in spec["workerGroupSpecs"]]


def test_the_training_job_fits_the_cluster_and_finds_its_example_in_the_image():
    assert TRAINING["spec"]["clusterSelector"] == JOB["spec"]["clusterSelector"]
    assert "WORKDIR /app\nCOPY deploy/job .\nCOPY examples examples\n" in (ROOT / "deploy/Dockerfile").read_text()
    _, script, *words = TRAINING["spec"]["entrypoint"].split()
    assert (ROOT / Path(script).relative_to("/app")).is_file()
    assert yaml.safe_load(TRAINING["spec"]["runtimeEnvYAML"])["env_vars"]["PYTHONPATH"] == str(Path(script).parent)
    (trainers,) = (group for group in CLUSTER["spec"]["workerGroupSpecs"] if group["groupName"] == "trainers")
    gpus = trainers["replicas"] * int(
        trainers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    )
    assert int(words[words.index("--workers") + 1]) <= gpus


def test_the_image_looks_for_the_gpus_driver_where_gke_mounts_it():
    assert "ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in (ROOT / "deploy/Dockerfile").read_text().splitlines()
