"""Task machines: a business's own rules for which tool may run when. No I/O."""
