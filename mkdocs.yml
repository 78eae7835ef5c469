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
  - Tutorial:
      - tutorial.md
      - which-call.md
  - Guides:
      - freezing.md
      - bounds.md
      - gates.md
      - packing.md
      - sparse-layers.md
      - connections.md
      - edge-files.md
      - pruning.md
      - language-models.md
      - units.md
      - losses.md
      - audit.md
      - inspecting.md
      - saving.md
      - distributed.md
      - frameworks.md
      - Other tools: tools.md
      - faq.md
      - from-torch-prune.md
  - Reference:
      - api.md
      - benchmarks.md
      - reproductions.md
  - Internals:
      - architecture.md
      - kernels.md
      - Convolutions and tiles: tile-kernels.md
