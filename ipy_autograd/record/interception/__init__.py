"""Where the recorder stands between the program and torch, in full and in light recording."""
