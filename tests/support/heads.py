"""Tiny checkpoints with a multi-token head, and that head's logits from transformers' layers."""

import re

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from fusewright.engine.speculation.heads import HeadForward
from fusewright.models.state import KEPT
from tests.support import families
from tests.support.checkpoints import edit

ONE = {"num_hidden_layers": 1}
SPARSE = ONE | {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
INDEXED = SPARSE | {"layer_types": ["indexed_attention"], "indexer_types": ["full"]}
ATTENDING = ONE | {"layer_types": [families.FULL]}
HEADS = {
    "deepseek-v3": SPARSE,
    "deepseek-v3.2": INDEXED,
    "glm-4.5": SPARSE,
    "glm-4.7-flash": SPARSE,
    "glm-5": INDEXED,
    "qwen3-next": ATTENDING,
    "qwen3.5": ATTENDING,
    "qwen3.5-moe": ATTENDING,
    "nemotron-3": {"layers_block_type": [families.FULL, "moe"]},
}
"""For each family, the settings of a network that has only the head's layers."""


class Head:
    def __init__(self, name, folder):
        """Saves the family's model with a head, under the names that published checkpoints have."""
        self.net, self._block = families.network(name), families.network(name, **HEADS[name])
        count, source = (
            self.net.config.get_text_config().num_hidden_layers,
            np.random.default_rng(0),
        )
        self._offset = name.startswith("qwen")
        self._norms = torch.from_numpy(source.integers(32, 96, (2, 32)) / 64).float()
        self._projection = torch.from_numpy(source.integers(-16, 16, (32, 64)) / 64).float()
        if name.startswith("qwen"):
            layers, own = (
                "mtp.layers.{}.",
                "mtp.pre_fc_norm_embedding mtp.pre_fc_norm_hidden mtp.fc mtp.norm",
            )
        elif name.startswith("nemotron"):
            layers, own = "mtp.layers.{}.", "0.enorm 0.hnorm 0.eh_proj 1.final_layernorm"
            own = " ".join(f"mtp.layers.{x}" for x in own.split())
        else:
            layers, own = f"model.layers.{count}.", "enorm hnorm eh_proj shared_head.norm"
            own = " ".join(layers + x for x in own.split())
        block = load_file(families.save(folder / "block", self._block) / "model.safetensors")
        final = next(
            x for key, x in block.items() if re.search(r"(model|backbone)\.norm(_f)?\.", key)
        )
        values = *(self._norms - int(self._offset)), self._projection, final
        tensors = {f"{key}.weight": x.clone() for key, x in zip(own.split(), values, strict=True)}
        for key, x in block.items():
            if found := re.search(r"layers\.(\d)\.(.*)", key):
                tensors[layers.format(found[1]) + found[2]] = x
        self.folder = families.save(folder / "model", self.net)
        file = self.folder / "model.safetensors"
        save_file(
            {key: x.clone() for key, x in load_file(file).items()} | tensors, file, {"format": "pt"}
        )
        edit(self.folder / "config.json", num_nextn_predict_layers=1)

    def hidden(self, ids):
        return self.net.base_model(torch.tensor([ids]), use_cache=False).last_hidden_state[0]

    def logits(self, ids, guessed=()):
        """After each token but the first, and then after each guessed one."""
        states, config = self.hidden(ids)[:-1], self.net.config.get_text_config()
        epsilon = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
        for count in range(len(guessed) + 1):
            tokens = self.net.get_input_embeddings()(torch.tensor([*ids[1:], *guessed[:count]]))
            pairs = zip((tokens, states), self._norms, strict=True)
            both = torch.cat([torch.rms_norm(x, [32], w, epsilon) for x, w in pairs], -1)
            given = (both @ self._projection.T)[None]
            out = self._block.base_model(inputs_embeds=given, use_cache=False).last_hidden_state[0]
            states = torch.cat([states, out[-1:]])
        return self.net.get_output_embeddings()(out).numpy()

    def errors(self, model, patch):
        """Runs a reply that has only three tokens to choose from, so that guesses are often right.

        Gives the reply, and how far the logits of the head's latest steps are from these.
        """
        steps, run = [], HeadForward.run

        def watched(forward, spans):
            prediction = run(forward, spans)
            steps.append((spans[0], np.array(prediction.logits[0].tolist())))
            return prediction

        patch.setattr(HeadForward, "run", watched)
        patch.setattr("fusewright.engine.speculation.lookup.Lookup._follow", lambda *_: None)
        options = {"max_tokens": 60, "logprobs": 1, "logit_bias": dict.fromkeys([5, 6, 7], 50)}
        reply = model.generate(prompt := families.IDS[:20], **options)
        assert reply.logprobs == model.generate(prompt, speculate=False, **options).logprobs
        errors, wanted = [], []
        for span, got in steps:
            if KEPT in span.pages:
                known, guessed = (prompt + reply.token_ids)[: span.start + len(span.tokens) + 1], []
            else:
                guessed = guessed + span.tokens
            wanted.append((known, guessed, got))
        further = [x for x in wanted if x[1]]
        assert further
        for known, guessed, got in [*wanted[-6:], *further[-6:]]:
            want = self.logits(known, guessed)[-1]
            errors.append(float(np.linalg.norm(got - want) / np.linalg.norm(want)))
        return reply, errors
