site_name: diffpillars
site_description: Fast, exact PyTorch kernels for camera-based 3D detection
use_directory_urls: false # so that the pages also open from a folder. Search needs a server

theme:
  name: material
  font: false # the site fetches nothing from elsewhere
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]
hooks: [tools/site_pages.py]
watch: [README.md, dp_kernels, diffpillars]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [tools/site_docstrings.py]
            filters: ["!^_"]
            heading_level: 1
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /repository/

nav:
  - Home: index.md
  - Starting: [install.md, migrating.md, gpu.md, benchmarks.md]
  - Kernels: [kernels.md, boxes.md, lift.md, layers.md, onnx.md]
  - Models: [model.md, studio.md, weights.md, paper-method.md, detectors.md, cars.md, gans.md, papers.md]
  - Training: [commands.md, training.md, data.md, evaluation.md, custom.md]
  - Reference:
      - api.md
      - dp_kernels: api/dp_kernels.md
      - dp_kernels.convert: api/convert.md
      - dp_kernels.compat: api/compat.md
      - diffpillars: api/diffpillars.md
      - Editing and transforms: api/editing.md
      - Experiments: api/experiments.md
      - Models and data sets: api/models.md
  - Project:
      - development.md
      - Changelog: repository/CHANGELOG.md
