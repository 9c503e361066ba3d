"""The recorder, its observers, and the context that a diagnosis reads."""
