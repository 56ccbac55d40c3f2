"""From a user's data to batches: sources give records, which become examples, tokens and rows."""
