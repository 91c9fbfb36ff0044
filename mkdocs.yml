site_name: keras-maxout
theme:
  name: readthedocs
  # The highlighter would be fetched from another site.
  highlightjs: false
extra_css:
  - style.css
nav:
  - Getting started: index.md
  - layers.md
  - presets.md
  - sets.md
  - data.md
  - training.md
  - results.md
  - integration.md
  - migration.md
  - deployment.md
  - inspection.md
  - theory.md
  - performance.md
  - reference.md
  - architecture.md
exclude_docs: "*.py"
not_in_nav: source/
hooks:
  - docs/source_links.py
markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            # reference.md lists the members that are public.
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
validation:
  anchors: warn
  omitted_files: warn
