"""The release. It is apart so that every layer may import it."""

__version__ = "0.4.0"
