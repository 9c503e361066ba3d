"""What can be learnt about a run: from its remains (post-mortem) and by recording it."""
