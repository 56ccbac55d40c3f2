name: auto
shard: zero3
units: []
unused_params: false
context: 1
