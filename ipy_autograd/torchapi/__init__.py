"""What the package knows about torch: its private names, ops, graphs and tensor layouts."""
