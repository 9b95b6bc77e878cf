site_name: Sennit
exclude_docs: "*.py"
theme:
  name: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/fence_examples.py]
            show_source: false
            show_root_toc_entry: false
            show_if_no_docstring: false
            merge_init_into_class: true
            inherited_members: true
            heading_level: 3
            filters: ["!^_"]
            docstring_options:
              warnings: false
nav:
  - Tour: index.md
  - Learn features:
      - command-line.md
      - tables.md
      - language-models.md
      - exchange.md
      - report.md
      - data.md
      - first-dictionary.md
      - choosing.md
      - estimators.md
  - Restore pictures:
      - photos.md
      - restoration.md
  - Neural networks:
      - ties.md
      - training.md
      - layers.md
      - recipes.md
      - flat.md
      - devices.md
      - machines.md
      - format.md
      - pytorch.md
      - coming-from.md
  - Sparse models:
      - sparse-coding.md
      - autoencoders.md
      - preprocessing.md
  - Extend Sennit:
      - writing-a-layer.md
      - writing-a-callback.md
      - writing-a-penalty.md
      - writing-a-reader.md
      - architecture.md
  - Reference:
      - benchmarks.md
      - limits.md
      - glossary.md
      - api.md
