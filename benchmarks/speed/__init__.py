"""What compmode costs in time and memory. Each case runs in a new process, on one thread."""
