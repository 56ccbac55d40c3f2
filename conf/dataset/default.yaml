# With neither path nor name, the demo: signatures and docstrings from Python's standard library.
path: null            # a JSON Lines, JSON, CSV, TSV, text or Parquet file; a glob or a folder; or a list of those
weights: null         # for each entry of path, its share of the examples drawn
name: null            # a hub dataset, with its subset and split
subset: null
split: train
columns:              # where the names are not the usual ones; a list of columns is joined
  prompt: null
  completion: null
  messages: null
  text: null
  ignore: []          # columns to leave out on purpose
allow: []             # any of dropped_system, dropped_tools, unread_marks, doubled_markup
encoding: null        # of text files that are not Unicode, such as cp1252
quoted: null          # whether quotes in a table enclose cells; null asks where a TSV leaves that in doubt
chat_template: null   # a Jinja file, or a model to take it from; null is the model's own
held_out: 64          # examples set aside, but never over a tenth of the data
held_out_path: null   # files to evaluate on, given as path is; nothing is then set aside
cache_dir: null       # where tokens are kept; null is ~/.cache/precisionwrap/tokens
