# metrics.jsonl alone, which every run writes.
name: none
