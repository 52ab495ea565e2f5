# `mkdocs serve` shows the site, and `mkdocs build` writes it to build/site.
site_name: numpyro_nac
site_description: Nested Archimedean copulas for NumPyro, with exact censored likelihoods
site_dir: build/site
use_directory_urls: false  # so that the pages also open from disk
hooks: [scripts/site_hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, notebooks, numpyro_nac]

# Each of these is a warning, and a warning fails the build.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# The site has the repository's layout, so paths start at its top.
nav:
  - Start here:
      - Home: README.md
      - docs/introduction.md
      - docs/quick-start.md
      - docs/questions.md
  - Tutorials:
      - Regression: docs/regression.md
      - docs/own-model.md
      - Checking a fit: docs/plots.md
      - Predicting: docs/prediction.md
      - Case studies:
          - Retinopathy: notebooks/retinopathy.ipynb
          - Colon cancer: notebooks/colon.ipynb
          - Clusters and scores: notebooks/clusters_and_scores.ipynb
          - NAFLD: notebooks/nafld.ipynb
          - S&P 500: notebooks/sp500.ipynb
          - ICU labs: notebooks/icu_labs.ipynb
  - Guides:
      - Data:
          - docs/tables.md
          - docs/censoring.md
          - Data sets: docs/datasets.md
      - Dependence:
          - docs/trees.md
          - docs/families.md
          - docs/nesting.md
          - docs/mixtures.md
          - docs/custom-generators.md
          - docs/neural.md
      - Margins:
          - docs/margins.md
          - docs/times.md
      - Fitting:
          - docs/inference.md
          - docs/maximum-likelihood.md
          - ArviZ: docs/arviz.md
          - docs/saving.md
          - docs/distributed.md
      - Coming from other packages: docs/coming-from.md
  - Reference:
      - API:
          - Overview: docs/api.md
          - docs/api/fitting.md
          - docs/api/distributions.md
          - docs/api/generators.md
          - docs/api/margins.md
          - docs/api/data.md
          - docs/api/results.md
          - docs/api/plots.md
      - docs/limits.md
      - docs/performance.md
      - CHANGELOG.md
  - Internals:
      - docs/algorithm.md
      - CONTRIBUTING.md

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

extra_css: [docs/site.css]
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3.2.2/es5/tex-chtml.js

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            extensions: [scripts/site_hooks.py]
            filters: ["!."]  # no members, but those that a page lists as public
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
