"""Errors that the user can correct. The command line prints them without a traceback."""


class ConfigurationError(ValueError):
    """A setting, or the broker or directory that it names, cannot be used."""


class InputFormatError(ValueError):
    """An input file or message cannot be read, or is ambiguous."""


class CheckpointError(ValueError):
    """Stored state is missing, damaged, or incompatible with this version or these settings."""


class CheckpointSchemaError(CheckpointError):
    """Stored state has a key or a dtype that no migration accounts for."""
