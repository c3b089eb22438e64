site_name: Feedline
site_dir: build/site
hooks: [docs/site_hooks.py]

theme:
  name: material
  font: false # Or each page would fetch fonts from another site.
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

plugins: [search]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # GitHub's anchors.

validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
not_in_nav: /examples/*

nav:
  - Start:
      - Feedline: README.md
      - docs/quickstart.md
      - docs/concepts.md
  - Guides:
      - docs/images.md
      - docs/language-models.md
      - docs/speech.md
      - docs/video.md
      - docs/torch.md
  - On a cluster:
      - docs/service.md
      - docs/deployment.md
      - docs/security.md
  - Reference:
      - docs/datasets.md
      - docs/formats.md
      - docs/tables.md
      - docs/storage.md
      - docs/indexes.md
      - docs/streams.md
      - docs/sequences.md
      - docs/augmentation.md
      - docs/image-decoding.md
      - docs/loader.md
      - docs/frameworks.md
      - docs/presets.md
      - docs/moving.md
      - docs/profiling.md
      - docs/broadcast.md
      - docs/commands.md
      - docs/limits.md
      - docs/reference.md
      - docs/performance.md
      - CHANGELOG.md
  - Internals:
      - docs/architecture.md
      - CONTRIBUTING.md
