"""What a recording keeps: events, the writes to each storage, and the history of the passes."""
