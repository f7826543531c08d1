"""One module per command. Each chains steps of the lower layers."""
