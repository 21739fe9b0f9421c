"""The `reference` backend: each operator's formula, as plainly as it can be written. It is the specification."""
