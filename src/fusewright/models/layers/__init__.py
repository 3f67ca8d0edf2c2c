"""The layers that networks share, as plain tensor code.

A layer is a record of its settings. It is called with the `ForwardContext`, float32
[tokens, hidden], and the name of its module in the checkpoint, and asks for its own weights.
"""

from fusewright.models.layers.activations import Activation
from fusewright.models.layers.attention import Attention, attend, cached
from fusewright.models.layers.compressed import CompressedAttention, Compressor
from fusewright.models.layers.convolution import ShortConvolution, causal_convolution
from fusewright.models.layers.delta_net import GatedDeltaNet
from fusewright.models.layers.experts import Experts, MixtureOfExperts
from fusewright.models.layers.hyper_connections import GatedStreams, MixedStreams
from fusewright.models.layers.indexers import BlockSparseAttention, Indexer, SparseLatentAttention
from fusewright.models.layers.latent import LatentAttention
from fusewright.models.layers.linear import down, embed, head, linear, residual, up
from fusewright.models.layers.mamba import Mamba2
from fusewright.models.layers.mlp import Mlp
from fusewright.models.layers.norms import LayerNorm, RmsNorm
from fusewright.models.layers.rope import Rope
from fusewright.models.layers.routers import Router

__all__ = [
    "Activation",
    "Attention",
    "BlockSparseAttention",
    "CompressedAttention",
    "Compressor",
    "Experts",
    "GatedDeltaNet",
    "GatedStreams",
    "Indexer",
    "LatentAttention",
    "LayerNorm",
    "Mamba2",
    "MixedStreams",
    "MixtureOfExperts",
    "Mlp",
    "RmsNorm",
    "Rope",
    "Router",
    "ShortConvolution",
    "SparseLatentAttention",
    "attend",
    "cached",
    "causal_convolution",
    "down",
    "embed",
    "head",
    "linear",
    "residual",
    "up",
]
