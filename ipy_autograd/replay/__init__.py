"""Running the user's code again: what to run, and how to leave no trace of it."""
