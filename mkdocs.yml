site_name: mmreg
site_dir: build/docs
use_directory_urls: false # so that the pages open from the file system

nav:
  - index.md
  - tutorial.md
  - Manual:
      - api.md
      - commands.md
      - files.md
      - dicom.md
      - grids.md
      - alignment.md
      - losses.md
      - results.md
      - outputs.md
      - cine.md
      - tracking.md
      - long-axis.md
      - segmentation.md
      - series.md
      - cohorts.md
      - networks.md
      - operators.md
      - gpu.md
  - Background:
      - conventions.md
      - method.md
      - benchmarks.md
      - reproduction.md
      - data.md
      - architecture.md
  - API reference:
      - reference/mmreg.md
      - reference/evaluation.md
      - reference/phantom.md
      - reference/mmkernels.md
      - reference/lowlevel.md

exclude_docs: |
  *.py
  __pycache__/

# `--strict` turns each warning into an error.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # it would load from a CDN; Pygments highlights at build time
extra_css:
  - site/tables.css

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., python]
          options:
            docstring_style: google
            extensions: [dataclasses, docs/site/option_fields.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
