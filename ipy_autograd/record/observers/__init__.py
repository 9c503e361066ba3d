"""What the rules watch for while a run is recorded."""
