"""What a compiled module costs: its file, its memory and its latency."""
