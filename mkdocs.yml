site_name: plywise
site_description: Reinforcement learning on JAX, with one command and one API
site_dir: build/site
use_directory_urls: false
exclude_docs: hooks/
hooks: [docs/hooks/generate_pages.py]
watch: [README.md, CHANGELOG.md]

# The site loads nothing from other hosts, so it has no web fonts and no `repo_url`.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight, search.suggest]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra:
  generator: false
extra_css: [tables.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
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
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            separate_signature: true
            show_source: false

# The hook generates index.md, changelog.md and the pages below Reference.
nav:
  - Home: index.md
  - Guide:
      - algorithm-selection.md
      - from-sb3.md
      - usage.md
      - environments.md
      - suites.md
      - games.md
      - datasets.md
      - extending.md
      - devices.md
      - cluster.md
      - run-directory.md
  - Algorithms:
      - model-free.md
      - value-based.md
      - goals.md
      - information.md
      - muzero.md
      - model-based.md
      - offline.md
      - width-planning.md
      - multi-agent.md
      - search.md
      - width-search.md
  - Tools:
      - reports.md
      - tuning.md
      - video.md
      - deployment.md
  - Reference:
      - Overview: reference.md
  - Project:
      - benchmarks.md
      - architecture.md
      - changelog.md
