site_name: beam_vllm
site_dir: build/site
# Each page is then a file, so the site also opens from the disk.
use_directory_urls: false
strict: true
hooks: [scripts/mkdocs_hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, beam_vllm, examples]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Readers' browsers would fetch the fonts from Google.
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # These are GitHub's anchors, so that a link that passes here works there too.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["scripts/mkdocs_hooks.py:ExamplesAsCode"]
            docstring_options: {ignore_init_summary: true, warn_missing_types: false}
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Home: README.md
  - First steps:
      - Install: docs/start/install.md
      - Tutorial: docs/start/tutorial.md
      - From Beam's handlers: docs/start/from-beam.md
  - Run a job:
      - The command: docs/guides/command-line.md
      - Job files: docs/guides/jobs.md
      - Python and notebooks: docs/guides/python.md
      - Pipelines: docs/guides/pipelines.md
      - Streams: docs/guides/streams.md
      - Beam YAML: docs/guides/yaml.md
      - Dataflow: docs/guides/dataflow.md
      - Other clusters: docs/guides/clusters.md
      - Resume and repair: docs/guides/resume.md
      - Testing: docs/guides/testing.md
  - Ask for what you need:
      - Recipes: docs/guides/recipes.md
      - Labels, fields and confidence: docs/guides/answers.md
      - Several questions: docs/guides/questions.md
      - Several steps: docs/guides/programs.md
      - Documents and scans: docs/guides/documents.md
  - Make it right and cheap:
      - Reviewing answers: docs/guides/reviewing.md
      - Evaluate: docs/guides/evaluate.md
      - Examples in the prompt: docs/guides/examples.md
      - The student: docs/guides/student.md
      - Saving GPU time: docs/guides/speed.md
  - Reference:
      - Settings and flags: docs/reference/settings.md
      - Python API: docs/reference/api.md
      - Templates: docs/reference/templates.md
      - Columns: docs/reference/columns.md
      - Files: docs/reference/files.md
      - Requests: docs/reference/requests.md
      - Handlers: docs/reference/handlers.md
      - RunInference: docs/reference/run-inference.md
      - Engines: docs/reference/engines.md
      - Failures: docs/reference/failures.md
      - Metrics: docs/reference/metrics.md
      - What has been run: docs/reference/tested.md
      - Changelog: CHANGELOG.md
  - The inside:
      - Architecture: docs/inside/architecture.md
      - Stored formats: docs/inside/checkpoints.md
      - Measurements: docs/inside/performance.md
      - Contributing: CONTRIBUTING.md
