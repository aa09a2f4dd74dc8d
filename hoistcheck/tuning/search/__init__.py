"""Which builds to try, and which of them wins. Nothing here compiles or reads a clock."""
