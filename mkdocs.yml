site_name: portakern
site_dir: build/site
strict: true
theme: readthedocs
hooks: [docs/reference.py]
exclude_docs: "*.py\n__pycache__/"
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [pymdownx.superfences, tables, toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warnings: false}
            extensions: [docs/doctests.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Speed up a model: [accelerate.md, flax.md, ops.md, attention.md, quantization.md, sharding.md]
  - Use a checkpoint: [models.md, encoders.md, tokenizers.md, serving.md, training.md, checkpoints.md, saving.md]
  - Manage the device: [devices.md, precompile.md, tuning.md, support.md, cuda.md, tpu.md]
  - Write an op, a kernel or a family: [own-ops.md, backends.md, families.md, architecture.md]
  - Look up: [performance.md, reference.md, changelog.md]
