"""What a record means: which columns and turns make up its example."""
