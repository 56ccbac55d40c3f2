"""`export`: files that the model's own library loads. The folder cannot take the function's name."""
