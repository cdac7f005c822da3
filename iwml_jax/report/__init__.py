"""Tables, figures, the HTML page, TensorBoard scalars and terminal output."""
