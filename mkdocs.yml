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
            group_by_category: false
            heading_level: 3
            inherited_members: true
            members: []
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            docstring_options: { warn_missing_types: false }

nav:
  - Home: index.md
  - tutorial.md
  - concepts.md
  - Train and resume:
      - how-to/own-loop.md
      - how-to/transformers.md
      - how-to/lightning.md
      - how-to/hydra.md
      - how-to/resume.md
      - how-to/verdicts.md
      - how-to/checkpoints.md
  - Go back:
      - how-to/guard.md
      - how-to/replay.md
      - how-to/sweeps.md
  - Log and look:
      - how-to/tracking.md
      - how-to/view.md
      - how-to/analysis.md
      - how-to/mongodb.md
  - GPUs and clusters:
      - how-to/gpus.md
      - how-to/ranks.md
      - how-to/slurm.md
      - how-to/bucket.md
      - how-to/damage.md
  - Coming from:
      - W&B: how-to/coming-from/wandb.md
      - TensorBoard: how-to/coming-from/tensorboard.md
      - Sacred: how-to/coming-from/sacred.md
      - FastGen: how-to/coming-from/fastgen.md
  - Experiments:
      - how-to/experiments/running.md
      - how-to/experiments/own-model.md
      - how-to/experiments/callbacks.md
      - how-to/experiments/strategies.md
  - Generative models:
      - how-to/experiments/methods.md
      - how-to/experiments/data.md
      - how-to/experiments/own-generator.md
      - how-to/experiments/distillation.md
      - how-to/experiments/teachers.md
      - how-to/experiments/evaluation.md
      - how-to/experiments/ema.md
  - Reference:
      - Python API: reference/api.md
      - Commands: reference/commands.md
      - Config keys: reference/config.md
      - Own loops: reference/loops.md
      - Attach: reference/attach.md
      - Verdicts: reference/verdicts.md
      - Going back: reference/going-back.md
      - Sweeps: reference/sweeps.md
      - Checkpoints: reference/checkpoints.md
      - Tracking: reference/tracking.md
      - Reading: reference/reading.md
      - Mirrors: reference/mirrors.md
      - GPUs: reference/gpus.md
      - Clusters: reference/clusters.md
      - The trainer: reference/trainer.md
      - Generative models: reference/generative.md
      - Other tools: reference/coming-from.md
      - FastGen: reference/fastgen.md
      - Limits and safety: reference/limits.md
      - Formats: reference/formats.md
      - Performance: reference/performance.md
      - Costs at ten times the size: reference/growth.md
  - Notebooks:
      - analysis/notebooks/killed_and_resumed.ipynb.md
      - analysis/notebooks/compare_forks.ipynb.md
      - analysis/notebooks/choose_an_ema.ipynb.md
  - CHANGELOG.md
  - architecture.md
