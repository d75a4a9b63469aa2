site_name: optaxclip
strict: true
theme:
  name: readthedocs
  highlightjs: true
nav:
  - index.md
  - stabilize.md
  - brake.md
  - rewind.md
  - blow-up.md
  - choosing.md
  - grouping.md
  - training-step.md
  - optimizers.md
  - methods.md
  - configs.md
  - metrics.md
  - loops.md
  - rules.md
  - sharding.md
  - migrating.md
  - examples.md
  - study.md
  - healthy.md
  - report.md
  - flow-study.md
  - performance.md
  - api.md
  - architecture.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            members_order: __all__
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
