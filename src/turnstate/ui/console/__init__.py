"""`turnstate console`: a web app over a store, for one person on this machine."""
