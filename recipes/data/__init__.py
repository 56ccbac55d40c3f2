"""From a user's data to batches.

`files` reads records, `records` makes examples of them, and `chat` finds what the assistant writes in each.
The modules here turn those into tokens, rows and batches.
"""
