"""What the driver does for calls, besides running a tool."""
