"""What the package knows about other libraries, with one module for each."""
