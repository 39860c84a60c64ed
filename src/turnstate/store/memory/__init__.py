"""The default store, which writes nothing to disk."""
