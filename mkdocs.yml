site_name: Milepost
strict: true
use_directory_urls: false # So that site/index.html works without a server.
hooks: [docs/site_hooks.py]
exclude_docs: "*.py*"
watch: [CHANGELOG.md]

theme:
  name: material
  font: false # It would come from Google.
  icon:
    logo: material/sign-direction
  features: [content.code.copy, navigation.footer, toc.follow]
  palette:
    primary: blue grey

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            members: []
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            # The arguments of a class are described in its own docstring, and a subclass may inherit them.
            docstring_options: { warn_missing_types: false }
