"""Other libraries' operators, under their own names: `torchao` and `flute`. Both need torch."""
