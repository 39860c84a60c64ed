"""Try task files on conversations that are over. No model and no tool is called."""
