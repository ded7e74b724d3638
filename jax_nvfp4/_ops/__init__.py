"""One module per operation: its function, its contract, its reference and its rules."""
