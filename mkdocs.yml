site_name: saedb
site_description: The database for sparse-autoencoder activations
use_directory_urls: false # so that site/index.html also opens straight from the disk
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]

# A broken link or anchor, or a page that is missing from `nav`, fails the build.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # it would come from a CDN, so Pygments colours the code instead
  navigation_depth: 2
extra_css: [pygments.css, style.css]

markdown_extensions:
  - codehilite:
      guess_lang: false
  - toc:
      permalink: "#"

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Terms: terms.md
  - Build a store:
      - Ingesting texts: ingest.md
      - Input files: inputs.md
      - Transcripts: transcripts.md
      - Getting an SAE: saes.md
      - Models and hooks: models.md
      - CPUs, GPUs and clusters: hardware.md
  - Study features:
      - The explorer: explorer.md
      - From a labelled corpus to a finding: analysis.md
      - Finding and naming: finding.md
      - Queries and comparisons: queries.md
      - Statistical tests: statistics.md
      - SQL: sql.md
      - Using Python: python.md
      - Logit effects and neighbours: lens.md
      - Labels from a language model: explaining.md
  - Run experiments:
      - Prompts: prompts.md
      - Scoring, ablating and steering: experiments.md
      - Two published studies: studies.md
  - Keep and share:
      - Editing a store: editing.md
      - Sharing and checking: sharing.md
  - Reference:
      - Commands: commands.md
      - Python API: api.md
      - Performance: performance.md
      - Store format: format.md
      - Architecture: architecture.md
