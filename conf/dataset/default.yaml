# With neither path nor name, the demo: signatures and docstrings from Python's standard library.
path: null            # a JSON Lines, JSON, CSV, TSV, text or Parquet file
name: null            # a hub dataset, with its subset and split
subset: null
split: train
columns: {prompt: null, completion: null, messages: null, text: null}   # where the names are not the usual ones
encoding: null        # of text files, such as cp1250; null tells UTF-8, UTF-16 and Windows-1252 apart
chat_template: null   # a Jinja file, or a model to take it from; null is the model's own
held_out: 64          # examples set aside, but never over a tenth of the data
held_out_path: null   # a file to evaluate on; nothing is then set aside
