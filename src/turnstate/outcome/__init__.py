"""What a run comes to, as data, in words and in pictures."""
