"""The faults that fill the memory."""
