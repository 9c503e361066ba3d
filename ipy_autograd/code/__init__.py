"""The user's source code: its cells and files, and what each statement does."""
