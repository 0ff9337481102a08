"""What the `budget` step goes by: the choices that a model has, and the bytes that count."""
