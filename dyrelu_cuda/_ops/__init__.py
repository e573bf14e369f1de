"""One file for each family of ops: its options, checks, reference and native entries."""
