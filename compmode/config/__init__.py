"""Options, and the places that they are read from. Nothing here imports torch."""
