"""Any causal model that transformers defines, with transformers' own code as the model file.

The module is traced as a function of one whole sequence, with no cache and with plain attention.
That function is then rewritten for a step of the engine, by its structure alone:

| File | Does |
|---|---|
| `network.py` | The `Network`, and the few facts that a warm load needs. It imports no torch. |
| `module.py`, `sorted_experts.py` | Build transformers' module from config.json, with no weights |
| `capture.py`, `complex_pairs.py`, `longest.py` | Trace it to ATen, for a symbolic length |
| `weights.py`, `matrices.py` | Find each parameter in the checkpoint, and how matmuls read it |
| `lowering.py` | Turns the trace into tensor code for a whole sequence |
| `stepwise.py`, `sequence.py` | Turn that into code for a flat list of tokens |
| `attention.py`, `masks.py`, `paged.py` | Find attention and its mask, and give it the KV cache |
| `logit_rows.py` | Leaves the head only the tokens that need logits |
"""
