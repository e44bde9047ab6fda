"""transformers' vision towers, and how their features enter the token stream."""
