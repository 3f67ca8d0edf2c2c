// Grouped-query attention, spelled out as matmul, softmax, matmul.
//
// Queries turn by RoPE, as complex numbers. Four query heads share each key head. Key j is hidden
// from query i of batch b unless key_position[j] < query_limit[i] and j < lengths[b].
!heads = tensor<4x32x?x128xf16>
!scores = tensor<4x32x?x?xf32>
#same = affine_map<(b, h, i, d) -> (b, h, i, d)>
#by_position = affine_map<(b, h, i, d) -> (b, i, h, d)>
#shared = affine_map<(b, h, i, d) -> (b, i, h floordiv 4, d)>
#each = {indexing_maps = [#shared, #same], iterator_types = ["parallel", "parallel", "parallel", "parallel"]}

func.func private @repeat_heads(%x: tensor<4x?x8x128xf16>, %seq: index) -> !heads {
  %init = tensor.empty(%seq) : !heads
  %repeated = linalg.generic #each ins(%x : tensor<4x?x8x128xf16>) outs(%init : !heads) {
  ^bb0(%value: f16, %out: f16):
    linalg.yield %value : f16
  } -> !heads
  return %repeated : !heads
}

func.func @attention(
    %seq: index, %rotation: tensor<?x64xcomplex<f32>>,
    %q: tensor<4x?x32x64x2xf16>, %k: tensor<4x?x8x64x2xf16>, %v: tensor<4x?x8x128xf16>,
    %key_position: tensor<?xi64>, %query_limit: tensor<?xi64>, %lengths: tensor<4xi64>
) -> tensor<4x?x32x128xf16> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %hidden = arith.constant 0xFF800000 : f32
  %scale = arith.constant 0.08837890625 : f32
  %heads_init = tensor.empty(%seq) : !heads
  %queries = linalg.generic {
      indexing_maps = [
        affine_map<(b, h, i, d) -> (b, i, h, d floordiv 2, 0)>,
        affine_map<(b, h, i, d) -> (b, i, h, d floordiv 2, 1)>,
        affine_map<(b, h, i, d) -> (i, d floordiv 2)>, #same],
      iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%q, %q, %rotation : tensor<4x?x32x64x2xf16>, tensor<4x?x32x64x2xf16>, tensor<?x64xcomplex<f32>>)
      outs(%heads_init : !heads) {
  ^bb0(%even: f16, %odd: f16, %turn: complex<f32>, %out: f16):
    %re = arith.extf %even : f16 to f32
    %im = arith.extf %odd : f16 to f32
    %pair = complex.create %re, %im : complex<f32>
    %turned = complex.mul %pair, %turn : complex<f32>
    %d = linalg.index 3 : index
    %half = affine.apply affine_map<(d) -> (d mod 2)>(%d)
    %is_even = arith.cmpi eq, %half, %c0 : index
    %part = scf.if %is_even -> f32 {
      %x = complex.re %turned : complex<f32>
      scf.yield %x : f32
    } else {
      %y = complex.im %turned : complex<f32>
      scf.yield %y : f32
    }
    %narrow = arith.truncf %part : f32 to f16
    linalg.yield %narrow : f16
  } -> !heads
  %flat_k = tensor.collapse_shape %k [[0], [1], [2], [3, 4]] : tensor<4x?x8x64x2xf16> into tensor<4x?x8x128xf16>
  %keys = call @repeat_heads(%flat_k, %seq) : (tensor<4x?x8x128xf16>, index) -> !heads
  %values = call @repeat_heads(%v, %seq) : (tensor<4x?x8x128xf16>, index) -> !heads

  // Batch and head become one axis for the matmuls, and two again for the mask.
  %q3 = tensor.collapse_shape %queries [[0, 1], [2], [3]] : !heads into tensor<128x?x128xf16>
  %k3 = tensor.collapse_shape %keys [[0, 1], [2], [3]] : !heads into tensor<128x?x128xf16>
  %v3 = tensor.collapse_shape %values [[0, 1], [2], [3]] : !heads into tensor<128x?x128xf16>
  %dots_init = tensor.empty(%seq, %seq) : tensor<128x?x?xf32>
  %dots_zero = linalg.fill ins(%zero : f32) outs(%dots_init : tensor<128x?x?xf32>) -> tensor<128x?x?xf32>
  %dots3 = linalg.batch_matmul
      indexing_maps = [affine_map<(b, i, j, d) -> (b, i, d)>, affine_map<(b, i, j, d) -> (b, j, d)>, affine_map<(b, i, j, d) -> (b, i, j)>]
      ins(%q3, %k3 : tensor<128x?x128xf16>, tensor<128x?x128xf16>) outs(%dots_zero : tensor<128x?x?xf32>) -> tensor<128x?x?xf32>
  %dots = tensor.expand_shape %dots3 [[0, 1], [2], [3]] output_shape [4, 32, %seq, %seq] : tensor<128x?x?xf32> into !scores
  %scores_init = tensor.empty(%seq, %seq) : !scores
  %scores = linalg.generic {
      indexing_maps = [#same, affine_map<(b, h, i, j) -> (j)>, affine_map<(b, h, i, j) -> (i)>, affine_map<(b, h, i, j) -> (b)>, #same],
      iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%dots, %key_position, %query_limit, %lengths : !scores, tensor<?xi64>, tensor<?xi64>, tensor<4xi64>)
      outs(%scores_init : !scores) {
  ^bb0(%dot: f32, %position: i64, %limit: i64, %length: i64, %out: f32):
    %j = linalg.index 3 : index
    %j64 = arith.index_cast %j : index to i64
    %earlier = arith.cmpi slt, %position, %limit : i64
    %filled = arith.cmpi slt, %j64, %length : i64
    %visible = arith.andi %earlier, %filled : i1
    %scaled = arith.mulf %dot, %scale : f32
    %score = arith.select %visible, %scaled, %hidden : f32
    linalg.yield %score : f32
  } -> !scores
  %weights = linalg.softmax dimension(3) ins(%scores : !scores) outs(%scores_init : !scores) -> !scores
  %weights3 = tensor.collapse_shape %weights [[0, 1], [2], [3]] : !scores into tensor<128x?x?xf32>
  %narrow3 = arith.truncf %weights3 : tensor<128x?x?xf32> to tensor<128x?x?xf16>
  %sums_init = tensor.empty(%seq) : tensor<128x?x128xf32>
  %sums_zero = linalg.fill ins(%zero : f32) outs(%sums_init : tensor<128x?x128xf32>) -> tensor<128x?x128xf32>
  %sums3 = linalg.batch_matmul ins(%narrow3, %v3 : tensor<128x?x?xf16>, tensor<128x?x128xf16>) outs(%sums_zero : tensor<128x?x128xf32>) -> tensor<128x?x128xf32>
  %sums = tensor.expand_shape %sums3 [[0, 1], [2], [3]] output_shape [4, 32, %seq, 128] : tensor<128x?x128xf32> into tensor<4x32x?x128xf32>
  %result_init = tensor.empty(%seq) : tensor<4x?x32x128xf16>
  %result = linalg.generic {indexing_maps = [#same, #by_position], iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%sums : tensor<4x32x?x128xf32>) outs(%result_init : tensor<4x?x32x128xf16>) {
  ^bb0(%sum: f32, %out: f16):
    %narrow = arith.truncf %sum : f32 to f16
    linalg.yield %narrow : f16
  } -> tensor<4x?x32x128xf16>
  return %result : tensor<4x?x32x128xf16>
}
