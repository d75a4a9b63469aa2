site_name: optaxclip
strict: true
theme:
  name: readthedocs
  highlightjs: true
nav:
  - Start: [index.md, choosing.md, migrating.md]
  - Guides: [stabilize.md, blow-up.md, training-step.md, loops.md, grouping.md, configs.md]
  - Reference: [api.md, rules.md, methods.md, evidence.md, architecture.md]
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/imported.py]
            heading_level: 3
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
