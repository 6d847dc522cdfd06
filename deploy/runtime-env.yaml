# For `ray job submit --runtime-env`, run from the repository's root; see docs/deployment.md.
# Tested: tests/cluster/test_started_head.py submits the job with this file.
working_dir: deploy/job
# The wheel goes unpacked. Given a .whl, Ray would install all its dependencies again, torch included, on every node.
py_modules:
  - dist/unpacked/raykg
  - dist/unpacked/raykg_actors
