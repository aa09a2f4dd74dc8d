"""How a weight is stored for its kernel. Nothing here knows an instruction set."""
