"""What runs during backward: the gradient store, and stepping as gradients arrive."""
