"""Online prediction-interval methods. Each is a subclass of `base.Method`."""
