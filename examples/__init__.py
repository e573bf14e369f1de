"""The training example. The studies share its data and its loop."""
