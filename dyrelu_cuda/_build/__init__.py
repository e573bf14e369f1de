"""What to compile (`recipe`), how (`toolkit`, `commands`, `builder`), and where to (`cache`)."""
