"""What the command's help shows too, without importing a model."""

MAX_TOKENS, MAX_REPLY = 128, 1024
