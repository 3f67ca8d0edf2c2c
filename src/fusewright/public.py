"""The names that `import fusewright` gives: all of this module's that have no leading underscore.

`name as name` is how a type checker is told that an import is public.
"""

# ruff: noqa: I001 (It would give each name a statement of its own.)
from math import inf as inf, nan as nan, pi as pi

from fusewright.driver.compile import compile as compile
from fusewright.driver.executable import Executable as Executable
from fusewright.driver.load import load as load
from fusewright.eager.gemm import Quantized as Quantized, gemm as gemm
from fusewright.eager.jit import jit as jit
from fusewright.eager.quantize import quantize as quantize
from fusewright.engine.load import load_model as load_model
from fusewright.engine.model import Model as Model
from fusewright.engine.reply import Reply as Reply
from fusewright.errors import (
    Error as Error,
    FusionError as FusionError,
    FusionWarning as FusionWarning,
    SourceWarning as SourceWarning,
)
from fusewright.explain.records import KernelReport as KernelReport
from fusewright.explain.report import Report as Report
from fusewright.formats.define import (
    bf16 as bf16,
    dequantize as dequantize,
    f16 as f16,
    f32 as f32,
    i8 as i8,
    i16 as i16,
    i32 as i32,
    u8 as u8,
    u16 as u16,
    u32 as u32,
    weight_format as weight_format,
)
from fusewright.frontends.mlir.load import load_mlir as load_mlir, parse_mlir as parse_mlir
from fusewright.ir import dtypes as _dtypes
from fusewright.ir.evaluate import evaluate as evaluate
from fusewright.ir.graph import Program as Program
from fusewright.models import layers as layers, register_model as register_model
from fusewright.models.context import ForwardContext as ForwardContext
from fusewright.models.network import Network as Network
from fusewright.pytorch.api import from_torch as from_torch
from fusewright.quantizer.compare import compare_models as compare_models
from fusewright.quantizer.quantize import quantize_model as quantize_model
from fusewright.tensor.arrange import (
    arange as arange,
    asarray as asarray,
    broadcast_to as broadcast_to,
    concat as concat,
    expand_dims as expand_dims,
    flip as flip,
    full as full,
    full_like as full_like,
    materialize as materialize,
    matrix_transpose as matrix_transpose,
    moveaxis as moveaxis,
    ones as ones,
    ones_like as ones_like,
    permute_dims as permute_dims,
    repeat as repeat,
    reshape as reshape,
    roll as roll,
    split as split,
    squeeze as squeeze,
    stack as stack,
    swapaxes as swapaxes,
    take as take,
    take_along_axis as take_along_axis,
    tile as tile,
    tril as tril,
    triu as triu,
    unstack as unstack,
    zeros as zeros,
    zeros_like as zeros_like,
)
from fusewright.tensor.core import Tensor as Tensor
from fusewright.tensor.pointwise import (
    abs as abs,
    add as add,
    astype as astype,
    bitcast as bitcast,
    bitwise_and as bitwise_and,
    bitwise_invert as bitwise_invert,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_or as bitwise_or,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor,
    ceil as ceil,
    clip as clip,
    cos as cos,
    divide as divide,
    equal as equal,
    erf as erf,
    exp as exp,
    floor as floor,
    floor_divide as floor_divide,
    gelu as gelu,
    greater as greater,
    greater_equal as greater_equal,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    less as less,
    less_equal as less_equal,
    log as log,
    log1p as log1p,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    multiply as multiply,
    negative as negative,
    not_equal as not_equal,
    pow as pow,
    reciprocal as reciprocal,
    relu as relu,
    remainder as remainder,
    round as round,
    round_to as round_to,
    rsqrt as rsqrt,
    sigmoid as sigmoid,
    sign as sign,
    silu as silu,
    sin as sin,
    sqrt as sqrt,
    square as square,
    subtract as subtract,
    tanh as tanh,
    where as where,
)
from fusewright.tensor.reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    einsum as einsum,
    matmul as matmul,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    softmax as softmax,
    logsumexp as logsumexp,
    log_softmax as log_softmax,
    std as std,
    sum as sum,
    argsort as argsort,
    sort as sort,
    topk as topk,
    var as var,
)
from fusewright.tensor.scan import cumsum as cumsum, scan as scan
from fusewright.tensor.trace import dim as dim, spec as spec, trace as trace
from fusewright.verifier.api import verify as verify
from fusewright.verifier.verdicts import Verification as Verification, VerifyError as VerifyError

bool = _dtypes.BOOL
bfloat16 = _dtypes.BF16
float8_e4m3fn = _dtypes.E4M3
float8_e5m2 = _dtypes.E5M2
float16 = _dtypes.F16
float32 = _dtypes.F32
float64 = _dtypes.F64
int8 = _dtypes.I8
int16 = _dtypes.I16
int32 = _dtypes.I32
int64 = _dtypes.I64
uint8 = _dtypes.U8
uint16 = _dtypes.U16
uint32 = _dtypes.U32
uint64 = _dtypes.U64
newaxis = None

# NumPy's names for the same functions.
transpose, concatenate = permute_dims, concat
