"""Set-up for the demo and the live tests. No part of the package."""
