# Events in output_dir/tensorboard, tagged as in metrics.jsonl.
name: tensorboard
