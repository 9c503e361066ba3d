"""What holds the memory of a device, found with nothing switched on beforehand."""
