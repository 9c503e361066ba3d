"""Models that do not learn, although nothing raises."""
