"""Options, and the places that they are read from. Nothing here imports torch.

`options.Options` has each with its default, and `values` parses them. Start at `sources.resolve`, which takes
keywords over variables over `pyproject.toml`. Whatever is not valid is a `ConfigError` that names its source.
"""
