"""What a worker does beside its requests: it resumes runs, tells of changes, and erases."""
