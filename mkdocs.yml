site_name: hoistcheck
site_dir: build/site
strict: true
use_directory_urls: false

theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another site.

nav:
  - index.md
  - tutorial.md
  - Guides:
      - onnx.md
      - tflite.md
      - gguf.md
      - pytorch.md
      - language-models.md
      - verifying.md
      - calling.md
      - arm.md
      - gpu.md
      - cmake.md
      - ci.md
      - tuning.md
  - Reference:
      - glossary.md
      - operators.md
      - commands.md
      - policies.md
      - wrapper.md
      - measuring.md
      - reports.md
      - profiles.md
      - api.md
  - Background:
      - performance.md
      - zoo.md
      - kernels.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
