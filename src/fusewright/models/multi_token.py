"""A checkpoint's multi-token (MTP) head, which guesses the token after the next.

It is one more layer. Its input is a projection of two things: the model's last hidden state at a
position, and the embedding of the token that was chosen from that state. The embedding and the
output matrix are the model's own. To guess further, its own output stands in for the model's state.
"""

from __future__ import annotations

from fusewright.models.context import ForwardContext
from fusewright.models.decoder import Decoder, HeadLayout
from fusewright.models.layers.linear import embed, linear
from fusewright.models.network import Network
from fusewright.tensor.arrange import concat, materialize
from fusewright.tensor.core import Tensor


class MultiTokenHead(Network):
    """Its token at position i is the model's at i + 1."""

    def __init__(self, model: Decoder, layout: HeadLayout):
        super().__init__(model.config)
        self._model, self._layout = model, layout

    def __call__(self, ctx: ForwardContext) -> Tensor:
        model, layout, width = self._model, self._layout, self.hidden_size
        hidden, hand_on = ctx.states.handed_over(width, ctx.hidden_dtype)
        x = embed(ctx, model.embedding, self.vocabulary, width, model.embedding_gain)
        x, hidden = (
            model.norm(ctx, x, layout.token_norm),
            model.norm(ctx, hidden, layout.state_norm),
        )
        x = linear(ctx, materialize(concat([x, hidden], axis=-1)), layout.projection, width)
        for layer, branches in layout.layers.items():
            for branch in branches:
                x = model.added(ctx, x, branch, layer)
        hand_on(model.norm(ctx, x, layout.final_norm))
        return model.logits(ctx, model.norm(ctx, ctx.select_for_logits(x), layout.final_norm))
