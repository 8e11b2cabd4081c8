"""An engine's stored state: its byte format, its migrations, and its strict restore."""
