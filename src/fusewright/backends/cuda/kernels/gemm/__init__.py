"""The GEMM on Hopper: many rows times quantized weights, with `wgmma`.

The result is computed transposed. Weights are dequantized in registers, as the left operand, and
the tensor cores read the activations from shared memory. So rows are an MMA's N, and a tile has
32 to 256 of them.

A block is warp-specialized and persistent. One warpgroup of *producers* only copies activations and
packed weights into a ring of stages. Two of *consumers* each take half of a tile's columns, and
dequantize the next operands while their last MMAs run. Producers fill the ring for the next tile
during an epilogue.

Stream-K: if the last wave of tiles would leave SMs idle, all blocks share its steps of depth
equally. With 4 blocks, 7 tiles and 32 steps, each block computes one tile, and then 24 of the other
96 steps. Partial sums go through scratch, and the last warp to arrive adds them in a fixed order.

With fp8 activations, a weight is divided by its column's unit as it is dequantized, and rounded to
e4m3. The epilogue multiplies by that unit and by the row's scale.
"""
