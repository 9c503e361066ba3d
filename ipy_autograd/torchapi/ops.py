"""The table of what is known about torch's ops: each entry is one trait, with the ops that have it.

An op is named as its function is (`mse_loss`), or as `graphs.op_name` spells its node (`to_copy`).
An op that is missing from an entry is treated as unknown, which costs time or an answer.
"""

from __future__ import annotations

from ..code.syntax import name_set
from . import internals

# What a call writes

QUERIES = internals.PRIVATE_QUERIES | name_set("""
    dim size numel nelement ndimension stride storage_offset is_contiguous is_floating_point
    is_complex element_size data_ptr untyped_storage __len__ __hash__ __repr__ __format__ __bool__
    is_inference get_device is_conj is_neg has_names __dir__ device __index__ is_tensor equal allclose
    """)
"""These neither make a tensor nor change one."""
INPLACE_OPERATORS = name_set("""
    __setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ifloordiv__ __imod__ __ipow__
    __iand__ __ior__ __ixor__ __ilshift__ __irshift__ __setstate__
    """)
LOOKUPS = ("embedding", "embedding_bag")
"""These write to their table if they are given `max_norm`."""
GATHERS = name_set("all_gather all_gather_into_tensor all_gather_single")
"""These collectives write to their first argument."""
SETTERS = name_set("data= grad=")
FLAG_SETTERS = name_set("requires_grad_ requires_grad=")
METADATA_WRITES = name_set("""
    detach_ share_memory_ requires_grad_ requires_grad= data= grad= set_ resize_ resize_as_ t_
    transpose_ squeeze_ unsqueeze_ as_strided_ swapaxes_ swapdims_ rename_
    """)
ONLY_INPLACE = name_set("copy_ normal_ uniform_ random_ requires_grad_ set_ exponential_")
"""These have no method of the same name that returns a new tensor."""
ZEROING = ("zero_", "fill_", "zeros_")
RESCALING = ("mul_", "div_", "clamp_", "clip_", "_min_", "_max_", "nan_to_num_")
"""The endings of the writes that clear a gradient, and of those that only rescale or clip it."""
UPDATES = name_set("sub_ add_ __isub__ __iadd__")
"""The writes with which people update a weight by hand."""

# What a result shares with its inputs

VIEW_PROPERTIES = name_set("T mT H mH real imag data")
MAY_ALIAS = name_set("""
    detach data to cpu cuda float double half coalesce contiguous as_subclass as_tensor asarray t
    transpose sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor sparse_bsr_tensor
    sparse_bsc_tensor sparse_compressed_tensor as_nested_tensor to_sparse to_sparse_csr
    """)
"""A sparse or wrapper tensor that these return may share the memory of their inputs."""
EXPORTS = name_set("numpy __array__ __dlpack__")
"""These hand a tensor's memory to another library."""
NOT_ONE_TENSOR = name_set("""
    max min sort topk split chunk unbind median mode kthvalue svd qr eig eigh slogdet std_mean
    var_mean meshgrid broadcast_tensors grad item tolist numpy size dim numel unique where
    values get pop copy""")
"""These may return something other than a single tensor."""

# How values move

REARRANGES = name_set(
    "view unsafe_view reshape_alias t transpose permute squeeze unsqueeze clone to_copy alias"
)
"""These nodes keep every element once."""
PICKS = name_set("slice select index index_select masked_select")
MOVING_NODES = REARRANGES | name_set(
    "expand slice select cat stack constant_pad_nd unfold as_strided split split_with_sizes unbind"
)
"""These nodes move elements to fixed places, and compute nothing."""
COPYING_NODES = MOVING_NODES | name_set("index index_select repeat copy_backwards")
"""The result of these nodes is a copy or a view of their input."""
MOVING_CALLS = name_set("""
    view reshape flatten unflatten squeeze unsqueeze t T mT transpose permute movedim __getitem__
    narrow select expand repeat repeat_interleave roll flip unfold chunk split unbind cat concat stack
    index_select gather __setitem__""")
"""These move values without changing them, so the same call moves their coordinates."""
CASTS = name_set("float half bfloat16 double to type div __truediv__")
"""These turn integers into floats."""
ADDS_AN_AXIS = name_set("unsqueeze view unsafe_view reshape reshape_alias __getitem__ sum mean t T")
BROADCASTS = name_set("add sub rsub mul div where expand")
ARITHMETIC = name_set("sub rsub __rsub__ __sub__ add mul")
ELEMENTWISE = name_set("""
    add sub rsub mul div neg pow abs exp log sqrt square clamp minimum maximum to_copy expand
    mse_loss huber_loss smooth_l1_loss""")

# How gradients flow

BACKWARDS = name_set("backward grad")
GRAD_MODE_SWITCHES = name_set("no_grad inference_mode set_grad_enabled")
ESCAPES = EXPORTS | name_set("item tolist __float__ __int__ __complex__")
"""These give a tensor's values to Python, which has no graph."""
FROM_PYTHON = name_set("tensor as_tensor asarray new_tensor full scalar_tensor")
DETACHES = name_set("item detach numpy tolist")
CUTTING_CALLS = DETACHES | name_set("data no_grad inference_mode argmax argmin")
"""The calls with which people most often cut a path."""
CONVERSIONS = name_set(
    "detach numpy cpu float double half to clone copy astype tolist from_numpy tensor as_tensor"
)
"""The calls of a round trip through numpy or Python."""
READS_ONLY_SHAPE = name_set("new_zeros new_ones new_empty new_full")
READS_ONLY_FIRST = name_set("to type_as view_as expand_as reshape_as")
ONE_OUTPUT_PER_INPUT = name_set("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d")
"""Each output of these is a view of one input, and owes nothing to the others."""
FLAT = name_set("normal bernoulli poisson uniform round floor ceil trunc sign sgn heaviside")
"""These keep a graph, and their derivative is zero."""
SUMS = name_set("add sub rsub")
SCALINGS = name_set("mul div")
LINEAR = SUMS | SCALINGS | name_set("neg mean sum to_copy squeeze view")
PRODUCTS = name_set("mul rmul matmul mm bmm linear einsum conv1d conv2d conv3d")
"""One factor of zero gives the other factor a gradient of zero."""
BIAS_INPUT = {"addmm": 0, "convolution": 2}
"""The input of a node that is a bias, and gets its gradient whatever the other operands are."""
READ_FOR: dict[str, dict[str, tuple[int, ...]]] = {
    "MmBackward0": {"self": (1,), "mat2": (0,)},
    "BmmBackward0": {"self": (1,), "mat2": (0,)},
    "MulBackward0": {"self": (1,), "other": (0,)},
    "MvBackward0": {"self": (1,), "vec": (0,)},
    "DotBackward0": {"self": (1,), "tensor": (0,)},
    "DivBackward0": {"self": (1,)},
    "AddmmBackward0": {"mat1": (2,), "mat2": (1,)},
    "ConvolutionBackward0": {"input": (1,), "weight": (0,)},
    "NativeLayerNormBackward0": {"weight": (0,), "bias": ()},
    "NativeGroupNormBackward0": {"weight": (0,)},
    "NativeBatchNormBackward0": {"weight": (0,)},
    "CudnnBatchNormBackward0": {"weight": (0,)},
}
"""For these nodes, a saved tensor is read only for the gradients of the listed inputs."""

# Which ops can make a NaN or an infinity

NAN_FREE_CALLS = name_set("""
    add sub rsub __rsub__ mul neg mm bmm matmul addmm linear conv1d conv2d conv3d einsum dot
    relu leaky_relu tanh sigmoid gelu silu dropout sum cat stack clone contiguous to float long t
    T mT transpose permute view reshape flatten squeeze unsqueeze expand __getitem__
    chunk split unbind narrow select detach data embedding max_pool2d avg_pool2d abs square copy
    zero fill zeros ones zeros_like ones_like randn rand randint arange eq ne lt le gt ge argmax
    layer_norm mse_loss addcmul lerp clamp unflatten pad roll sin cos batch_norm group_norm
    instance_norm conv_transpose1d conv_transpose2d conv_transpose3d max_pool1d max_pool3d avg_pool1d
    avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d interpolate hardtanh
    hardswish relu6 elu dropout2d baddbmm type_as expand_as view_as repeat repeat_interleave
    """)
"""These pass non-finite values on, but short of an overflow they never make one."""
NAN_FREE_NODES = name_set("""
    add sub rsub mul neg mm bmm addmm mv t transpose permute view unsafe_view reshape_alias
    expand squeeze unsqueeze select slice split split_with_sizes unbind cat stack clone to_copy sum
    mean relu leaky_relu tanh sigmoid gelu silu convolution embedding mse_loss as_strided alias
    native_layer_norm native_dropout accumulate_grad native_batch_norm cudnn_batch_norm
    miopen_batch_norm native_group_norm max_pool2_d_with_indices avg_pool2_d adaptive_avg_pool2_d
    upsample_nearest2_d upsample_bilinear2_d hardtanh hardswish elu baddbmm repeat""")
"""The same holds for the backward pass of these."""
MIXES_INFINITIES = name_set("mul sub")
"""These make a NaN of 0 × inf and of inf - inf."""
CAN_OVERFLOW = name_set("""
    add sub mul mm bmm matmul addmm linear conv1d conv2d conv3d einsum dot sum square mse_loss
    to half type_as batch_norm group_norm instance_norm conv_transpose1d conv_transpose2d
    conv_transpose3d baddbmm""")
"""These overflow in float16 on ordinary values."""

# Losses

LOSS_ENDINGS = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")
TAKES_PROBABILITIES = name_set("binary_cross_entropy multinomial bernoulli")
"""On a GPU, these check their input with an assertion in the kernel."""
TAKES_LABELS = name_set("cross_entropy nll_loss")
TAKES_LOGITS = name_set("cross_entropy binary_cross_entropy_with_logits log_softmax logsumexp")
TAKES_LOG_PROBABILITIES = name_set("nll_loss kl_div ctc_loss")
COMPARES = name_set("mse_loss l1_loss smooth_l1_loss huber_loss")
NORMALISES = name_set("softmax log_softmax")
LAYERS = name_set("addmm mm convolution")
GIVES_LOGITS = LAYERS | name_set("relu tanh")


DOMAINS = {
    **dict.fromkeys(("sqrt", "rsqrt", "pow", "log", "log2", "log10"), (0.0, float("inf"))),
    **dict.fromkeys(("acos", "asin", "atanh", "arccos", "arcsin"), (-1.0, 1.0)),
}
"""The least and the greatest input of the ops that give NaN beyond them."""
