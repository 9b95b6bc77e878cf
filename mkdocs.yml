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
  - ties.md
  - training.md
  - writing-a-callback.md
  - recipes.md
  - layers.md
  - writing-a-layer.md
  - devices.md
  - flat.md
  - first-dictionary.md
  - choosing.md
  - sparse-coding.md
  - writing-a-penalty.md
  - autoencoders.md
  - preprocessing.md
  - estimators.md
  - restoration.md
  - photos.md
  - tables.md
  - command-line.md
  - language-models.md
  - data.md
  - writing-a-reader.md
  - machines.md
  - coming-from.md
  - format.md
  - pytorch.md
  - benchmarks.md
  - limits.md
  - architecture.md
  - glossary.md
  - api.md
