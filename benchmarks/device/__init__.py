"""A first day on a device: healthy work, and every alarm that it raises."""
