"""Train, evaluate and predict. Needs the `train` extra."""
