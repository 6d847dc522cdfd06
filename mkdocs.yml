site_name: raykg
site_description: A data loader for knowledge-graph-embedding training, on Ray
use_directory_urls: false # so that the site also works from a folder, with no server
theme:
  name: readthedocs
  navigation_depth: 2
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            filters: ["!^_"]
nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Plain or BESS batches?: choosing.md
      - moving.md
  - Read a graph:
      - inputs.md
      - columns-and-ids.md
      - features.md
      - splits.md
      - time.md
      - store.md
  - Train one whole table:
      - plain.md
      - neighborhoods.md
      - host-table.md
      - stages.md
  - Train a sharded table:
      - batches.md
      - negatives.md
      - sharded-table.md
  - Train on sequences:
      - padded.md
      - collation.md
  - Run and evaluate:
      - loader.md
      - training.md
      - evaluation.md
      - drug-repurposing.md
      - deployment.md
      - performance.md
      - scaling.md
  - Reference:
      - api.md
      - command-line.md
      - random-streams.md
      - development.md
