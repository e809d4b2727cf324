"""The checkpoint file format. docs/checkpoints.md specifies it."""
