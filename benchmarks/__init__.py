"""`make bench`. No part of the test suite."""
