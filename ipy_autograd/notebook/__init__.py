"""All that knows IPython: the hook, the magics, the cell history and the panel's outputs."""
