"""Turn a graph into a picture of boxes and arrows, and write that as DOT or Mermaid."""
