name: single
shard: zero3
units: []
unused_params: false
context: 1
