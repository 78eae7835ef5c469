site_name: maskgrad
site_description: requires_grad for single elements of PyTorch tensors
strict: true
validation:
  omitted_files: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.snippets:
      check_paths: true
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_options:
              warn_missing_types: false
            extensions: [scripts/fence_examples.py]
            filters:
              - "!^_"
              - "!^(aligned_to|check_saved_names|dense_shape|extra_repr|pattern|positions)$"
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - index.md
  - Start:
      - tutorial.md
      - which-call.md
  - Make a model faster:
      - compressing.md
      - shipping.md
      - inference.md
      - units.md
      - language-models.md
      - pruning.md
      - packing.md
  - Control single elements:
      - freezing.md
      - bounds.md
      - tying.md
      - gates.md
      - ablating.md
      - derivatives.md
      - losses.md
  - Wire a layer:
      - sparse-layers.md
      - connections.md
      - edge-files.md
  - Use your own tools:
      - saving.md
      - inspecting.md
      - audit.md
      - distributed.md
      - frameworks.md
      - tools.md
      - from-torch-prune.md
      - faq.md
  - Reference:
      - api.md
      - reference/masks.md
      - reference/pruning.md
      - reference/units.md
      - reference/losses.md
      - reference/wiring.md
      - reference/tools.md
      - reference/edge-formats.md
      - reference/file-format.md
      - reference/compression-figures.md
      - reference/pruning-figures.md
      - reference/cost-figures.md
      - reference/saving-figures.md
      - benchmarks.md
      - reproductions.md
  - Internals:
      - architecture.md
      - kernels.md
      - tile-kernels.md
