"""The suite that every backend must pass on every device. Run it with `slimstep conformance`."""
