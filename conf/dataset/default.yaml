# With neither path nor name, the demo: signatures and docstrings from Python's standard library.
path: null            # a JSON Lines, JSON, CSV, TSV, text or Parquet file
name: null            # a hub dataset, with its subset and split
subset: null
split: train
columns: {prompt: null, completion: null, messages: null, text: null}   # where the names are not the usual ones
held_out: 64          # examples set aside, but never over a tenth of the data
held_out_path: null   # a file to evaluate on; nothing is then set aside
