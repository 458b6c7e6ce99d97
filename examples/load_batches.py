"""Load shuffled batches from a store, stop after one, and resume. Usage: load_batches.py STORE"""

import sys

import tokenway as tw

store = tw.Store.open(sys.argv[1])
loader = tw.Loader(store, batch_size=4, seed=0)
first = next(iter(loader))
state = loader.state_dict()  # JSON: save it beside the model's checkpoint.

resumed = tw.Loader(store, batch_size=4, seed=0)
resumed.load_state_dict(state)
for batch in [first, *resumed]:
    print(f"rows {batch.rows}: input_ids {batch['input_ids'].shape}, {batch.num_items} trained tokens")
