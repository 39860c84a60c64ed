"""The journal: the records that say what happened in a run, and how they are stored."""
