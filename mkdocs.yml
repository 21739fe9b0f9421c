site_name: pointattn
site_description: Fused CPU and GPU kernels for attention on point clouds
site_dir: build/site
strict: true

nav:
  - Home: index.md
  - Learn:
      - Four kinds of attention: concepts.md
      - Modules: modules.md
      - Networks: networks.md
      - Point Transformer V3: ptv3.md
      - Migrating a model: migration.md
      - Compiling and exporting: integration.md
      - One cloud on several processes: distributed.md
  - Operators:
      - Attention: operators.md
      - Geometry: geometry.md
      - Submanifold convolution: convolution.md
      - Further attention layers: variants.md
  - LiDAR:
      - Labelling: labelling.md
      - Training: training.md
      - File formats: file-formats.md
      - Accuracy: accuracy.md
  - Speed:
      - Performance: performance.md
      - Profiling: profiling.md
  - API reference:
      - pointattn: api/pointattn.md
      - functional: api/functional.md
      - nn: api/nn.md
      - models: api/models.md
      - compat: api/compat.md
      - tasks and data: api/tasks.md
  - Internals:
      - Contributing: contributing.md
      - GPU kernels: kernels.md
      - CPU kernels: cpu-kernels.md
      - The theses: theses.md

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: readthedocs
  highlightjs: false  # the pages are highlighted when they are built

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_", "!^extra_repr$"]
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
