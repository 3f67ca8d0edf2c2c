// A mixture-of-experts layer with 4-bit experts: each token goes to the best 2 of 6.
//
// A weight is a signed nibble times its group's scale. Nibbles are packed along the depth, in
// groups of 32. The text gathers a matrix for each token and slot; the compiler never does.
!tokens = tensor<?x128xf32>
!pairs = tensor<?x2x128xf32>
!codes = tensor<6x128x64xi8>
!scales = tensor<6x128x4xf16>
#same = affine_map<(t, s, n) -> (t, s, n)>

// One matmul for each token and slot, by the expert that it chose.
func.func private @experts(%x: !pairs, %ids: tensor<?x2xi32>, %codes: !codes, %scales: !scales) -> !pairs {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %count = tensor.dim %x, %c0 : !pairs
  %nibbles = iree_tensor_ext.bitcast %codes : !codes -> tensor<6x128x4x32xi4>
  %weights_init = tensor.empty() : tensor<6x128x4x32xf32>
  %grouped = linalg.generic {
      indexing_maps = [affine_map<(e, n, g, k) -> (e, n, g, k)>, affine_map<(e, n, g, k) -> (e, n, g)>, affine_map<(e, n, g, k) -> (e, n, g, k)>],
      iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%nibbles, %scales : tensor<6x128x4x32xi4>, !scales) outs(%weights_init : tensor<6x128x4x32xf32>) {
  ^bb0(%code: i4, %scale: f16, %out: f32):
    %whole = arith.sitofp %code : i4 to f32
    %wide = arith.extf %scale : f16 to f32
    %weight = arith.mulf %whole, %wide : f32
    linalg.yield %weight : f32
  } -> tensor<6x128x4x32xf32>
  %weights = tensor.collapse_shape %grouped [[0], [1], [2, 3]] : tensor<6x128x4x32xf32> into tensor<6x128x128xf32>
  %chosen_init = tensor.empty(%count) : tensor<?x2x128x128xf32>
  %chosen = iree_linalg_ext.gather dimension_map = [0] ins(%weights, %ids : tensor<6x128x128xf32>, tensor<?x2xi32>)
      outs(%chosen_init : tensor<?x2x128x128xf32>) -> tensor<?x2x128x128xf32>
  %init = tensor.empty(%count) : !pairs
  %zeros = linalg.fill ins(%zero : f32) outs(%init : !pairs) -> !pairs
  %y = linalg.contract
      indexing_maps = [affine_map<(t, s, n, k) -> (t, s, k)>, affine_map<(t, s, n, k) -> (t, s, n, k)>, affine_map<(t, s, n, k) -> (t, s, n)>]
      ins(%x, %chosen : !pairs, tensor<?x2x128x128xf32>) outs(%zeros : !pairs) -> !pairs
  return %y : !pairs
}

func.func @layer(
    %x: !tokens, %router: tensor<128x6xf32>,
    %up: !codes, %up_scales: !scales, %down: !codes, %down_scales: !scales
) -> !tokens {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %count = tensor.dim %x, %c0 : !tokens
  %logits_init = tensor.empty(%count) : tensor<?x6xf32>
  %logits_zero = linalg.fill ins(%zero : f32) outs(%logits_init : tensor<?x6xf32>) -> tensor<?x6xf32>
  %logits = linalg.matmul ins(%x, %router : !tokens, tensor<128x6xf32>) outs(%logits_zero : tensor<?x6xf32>) -> tensor<?x6xf32>
  %best_init = tensor.empty(%count) : tensor<?x2xf32>
  %ids_init = tensor.empty(%count) : tensor<?x2xi32>
  %best, %ids = iree_linalg_ext.topk dimension(1) ins(%logits : tensor<?x6xf32>) outs(%best_init, %ids_init : tensor<?x2xf32>, tensor<?x2xi32>) {
  ^bb0(%a: f32, %b: f32):
    %greater = arith.cmpf ogt, %a, %b : f32
    iree_linalg_ext.yield %greater : i1
  } -> tensor<?x2xf32>, tensor<?x2xi32>
  %shares_init = tensor.empty(%count) : tensor<?x2xf32>
  %shares = linalg.softmax dimension(1) ins(%best : tensor<?x2xf32>) outs(%shares_init : tensor<?x2xf32>) -> tensor<?x2xf32>
  %pairs_init = tensor.empty(%count) : !pairs
  %copies = linalg.broadcast ins(%x : !tokens) outs(%pairs_init : !pairs) dimensions = [1]
  %inner = call @experts(%copies, %ids, %up, %up_scales) : (!pairs, tensor<?x2xi32>, !codes, !scales) -> !pairs
  %active = math.tanh %inner : !pairs
  %outer = call @experts(%active, %ids, %down, %down_scales) : (!pairs, tensor<?x2xi32>, !codes, !scales) -> !pairs
  // The sum starts from the input, which makes it the residual too.
  %result = linalg.generic {
      indexing_maps = [#same, affine_map<(t, s, n) -> (t, s)>, affine_map<(t, s, n) -> (t, n)>],
      iterator_types = ["parallel", "reduction", "parallel"]}
      ins(%outer, %shares : !pairs, tensor<?x2xf32>) outs(%x : !tokens) {
  ^bb0(%y: f32, %share: f32, %sum: f32):
    %part = arith.mulf %y, %share : f32
    %more = arith.addf %sum, %part : f32
    linalg.yield %more : f32
  } -> !tokens
  return %result : !tokens
}
