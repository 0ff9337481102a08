"""What `restore` needs of an exact step, and `restore` itself."""
