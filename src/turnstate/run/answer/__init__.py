"""What makes a text an acceptable answer: its type, its checks, and what is no answer at all."""
