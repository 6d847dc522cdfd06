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
      - choosing.md
      - moving.md
  - Your graph:
      - inputs.md
      - columns-and-ids.md
      - features.md
      - store.md
  - Split and evaluate:
      - splits.md
      - time.md
      - inductive.md
      - evaluation.md
      - drug-repurposing.md
  - Train:
      - plain.md
      - neighborhoods.md
      - stages.md
      - host-table.md
      - sharded-table.md
      - training.md
  - Other batches:
      - batches.md
      - negatives.md
      - padded.md
      - collation.md
  - Run at scale:
      - loader.md
      - deployment.md
      - scaling.md
      - performance.md
      - platforms.md
  - Reference:
      - api.md
      - command-line.md
      - random-streams.md
      - development.md
