# `make docs` builds this into build/site. Paths start at the repository's root: see scripts/site_hooks.py.
site_name: Tokenway
site_dir: build/site
strict: true
use_directory_urls: false  # So that the pages open from a disk, with no server.
hooks: [scripts/site_hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            # One entry may describe several parameters. tests/docs/test_reference.py checks their names.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - How-to:
      - docs/how-to/fine-tune-with-trl.md
      - docs/how-to/pretrain-from-a-bucket.md
      - docs/how-to/train-on-rollouts.md
      - docs/how-to/classify-on-an-accelerator.md
      - docs/how-to/generate-over-a-file.md
  - Data:
      - docs/preparing.md
      - docs/files.md
      - docs/chat-templates.md
      - docs/questions.md
      - docs/token-ids.md
      - docs/tokenizers.md
      - docs/curating.md
      - docs/recipes.md
      - docs/scale.md
      - docs/formats.md
  - Training:
      - docs/batching.md
      - docs/order.md
      - docs/packing-and-mixing.md
      - docs/models.md
      - docs/trainers.md
      - docs/buckets.md
      - docs/rollouts.md
  - Generating and scoring:
      - docs/generating.md
      - docs/generating-files.md
      - docs/structured-output.md
      - docs/sampling.md
      - docs/accelerators.md
      - docs/evaluating.md
      - docs/export.md
  - Reference:
      - docs/api.md
      - docs/commands.md
      - docs/glossary.md
      - docs/moving.md
      - docs/limits.md
      - docs/benchmarks.md
      - CHANGELOG.md
  - Inside:
      - docs/architecture.md
      - docs/store-format.md
      - CONTRIBUTING.md
