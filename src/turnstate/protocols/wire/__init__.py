"""From the bytes of a response to JSON frames, in the same way for every protocol."""
