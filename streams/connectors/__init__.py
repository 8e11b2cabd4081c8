"""Tasks that run beside the service and connect it to other systems."""
