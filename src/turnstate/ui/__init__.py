"""An agent behind a web page."""
