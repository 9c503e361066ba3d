"""Makes the edits that fixers propose, in the latest version of each cell or file."""
