"""The attributes that each op has. Any other is refused, since to ignore it could give a wrong result.

The tables repeat ONNX's and ONNX Runtime's schemas, which take most of a second to import or are not installed.
tests/frontends/onnx/test_attributes.py compares them with both, and checks that the rules read what they list.
"""

from collections.abc import Collection

from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.functions import domain_of

_WINDOW = "auto_pad kernel_shape pads strides"
_CONV = f"{_WINDOW} dilations group"
_RECURRENT = "activation_alpha activation_beta activations clip direction hidden_size"
_ATTENTION = "mask_filter_value num_heads scale unidirectional"

# The keys list ops, and the values their attributes. An op that is not here has none.
# "name>=11" is an attribute that opset 11 added to the op, and "name<11" is one that opset 11 removed.
_STANDARD = {
    "ArgMax ArgMin": "axis keepdims select_last_index>=12",
    "AveragePool": f"{_WINDOW} ceil_mode>=10 count_include_pad dilations>=19",
    "BatchNormalization": "epsilon momentum spatial<9 training_mode>=14",
    "BitCast": "to",
    "BitShift": "direction",
    "Cast": "round_mode>=24 saturate>=19 to",
    "CastLike": "round_mode>=24 saturate>=19",
    "CausalConvWithState": "activation dilation>=29",
    "Celu Elu LeakyRelu Swish ThresholdedRelu": "alpha",
    "Clip": "max<11 min<11",
    "Col2Im": "dilations pads strides",
    "Compress Concat Flatten Gather GatherElements Hardmax LogSoftmax OneHot Scatter Softmax": "axis",
    "ConcatFromSequence": "axis new_axis",
    "ConstantOfShape": "value",
    "Conv ConvInteger QLinearConv": _CONV,
    "ConvTranspose": f"{_CONV} output_padding output_shape",
    "CumProd CumSum": "exclusive reverse",
    "DeformConv": "dilations group kernel_shape offset_group pads strides",
    "DepthToSpace": "blocksize mode>=11",
    "DequantizeLinear": "axis>=13 block_size>=21 output_dtype>=23",
    "DFT": "axis<20 inverse onesided",
    "Dropout": "ratio<12 seed>=12",
    "Einsum": "equation",
    "EyeLike": "dtype k",
    "GatherND": "batch_dims>=12",
    "Gelu": "approximate",
    "Gemm": "alpha beta transA transB",
    "GlobalLpPool": "p",
    "GridSample": "align_corners mode padding_mode",
    "GroupNormalization": "epsilon num_groups stash_type>=21",
    "GRU": f"{_RECURRENT} layout>=14 linear_before_reset",
    "HardSigmoid": "alpha beta",
    "If": "else_branch then_branch",
    "InstanceNormalization": "epsilon",
    "IsInf": "detect_negative detect_positive",
    "Loop SequenceMap": "body",
    "LpNormalization": "axis p",
    "LpPool": f"{_WINDOW} ceil_mode>=18 dilations>=18 p",
    "LRN": "alpha beta bias size",
    "LSTM": f"{_RECURRENT} input_forget layout>=14",
    "MaxPool": f"{_WINDOW} ceil_mode>=10 dilations>=10 storage_order>=8",
    "MaxRoiPool": "pooled_shape spatial_scale",
    "MaxUnpool": "kernel_shape pads strides",
    "MeanVarianceNormalization": "across_channels<9 axes>=9 epsilon>=29 normalize_variance<9",
    "MelWeightMatrix": "output_datatype",
    "Mod": "fmod",
    "Multinomial": "dtype sample_size seed",
    "NonMaxSuppression": "center_point_box",
    "Optional": "type",
    "Pad": "mode pads<11 value<11",
    "QuantizeLinear": "axis>=13 block_size>=21 output_dtype>=21 precision>=23 saturate>=19",
    "RandomNormal": "dtype mean scale seed shape",
    "RandomNormalLike": "dtype mean scale seed",
    "RandomUniform": "dtype high low seed shape",
    "RandomUniformLike": "dtype high low seed",
    "Range": "stash_type>=27",
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare": (
        "axes<18 keepdims noop_with_empty_axes>=18"
    ),
    "ReduceSum": "axes<13 keepdims noop_with_empty_axes>=13",
    "Reshape": "allowzero>=14",
    "Resize": (
        "antialias>=18 axes>=18 coordinate_transformation_mode>=11 cubic_coeff_a>=11 exclude_outside>=11"
        " extrapolation_value>=11 keep_aspect_ratio_policy>=18 mode nearest_mode>=11"
    ),
    "ReverseSequence": "batch_axis time_axis",
    "RMSNormalization": "axis epsilon stash_type",
    "RNN": f"{_RECURRENT} layout>=14",
    "RoiAlign": "coordinate_transformation_mode>=16 mode output_height output_width sampling_ratio spatial_scale",
    "RotaryEmbedding": "interleaved num_heads rotary_embedding_dim",
    "Scan": (
        "body directions<9 num_scan_inputs scan_input_axes>=9 scan_input_directions>=9 scan_output_axes>=9"
        " scan_output_directions>=9"
    ),
    "ScatterElements": "axis reduction>=16",
    "ScatterND": "reduction>=16",
    "Selu": "alpha gamma",
    "SequenceEmpty": "dtype",
    "Shape": "end>=15 start>=15",
    "Shrink": "bias lambd",
    "Slice": "axes<10 ends<10 starts<10",
    "SpaceToDepth": "blocksize mode>=28",
    "Split": "axis num_outputs>=18 split<13",
    "SplitToSequence": "axis keepdims",
    "Squeeze Unsqueeze": "axes<13",
    "STFT": "onesided",
    "TensorScatter": "axis mode",
    "TopK": "axis k<10 largest>=11 sorted>=11",
    "Transpose": "perm",
    "Trilu": "upper",
    "Unique": "axis sorted",
    "Upsample": "mode scales<9",
}
_RETIRED = {
    "Affine ParametricSoftplus ScaledTanh": "alpha beta",
    "Crop": "border scale",
    "ImageScaler": "bias scale",
    "Scale": "scale",
}
_MICROSOFT = {
    "Attention": f"{_ATTENTION} do_rotary past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim",
    "DequantizeLinear QLinearConcat QuantizeLinear": "axis",
    "DynamicQuantizeLSTM": f"{_RECURRENT} input_forget",
    "EmbedLayerNormalization": "epsilon mask_index_type",
    "FusedConv": f"{_CONV} activation activation_params",
    "FusedGemm": "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
    "FusedMatMul": "alpha transA transB transBatchA transBatchB",
    "GatherBlockQuantized": "bits block_size gather_axis quantize_axis",
    "GroupQueryAttention": (
        "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads local_window_size num_heads"
        " q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache smooth_softmax softcap"
        " v_quant_type"
    ),
    "MatMulBnb4": "K N block_size quant_type training_mode transB",
    "MatMulNBits": "K N accuracy_level bits block_size weight_prepacked",
    "MultiHeadAttention": _ATTENTION,
    "QAttention": f"{_ATTENTION} do_rotary past_present_share_buffer",
    "QEmbedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization": "epsilon",
    "QGemm TransposeMatMul": "alpha transA transB",
    "QLinearAveragePool": f"{_WINDOW} ceil_mode channels_last count_include_pad",
    "QLinearConv": f"{_CONV} channels_last",
    "QLinearGlobalAveragePool": "channels_last",
    "QLinearLeakyRelu QuickGelu": "alpha",
    "QLinearReduceMean": "axes keepdims",
    "QLinearSoftmax": "axis opset",
    "RotaryEmbedding": "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
}
_ENTRIES = {
    (domain, op_type): entries.split()
    for domain, table in (("", _STANDARD | _RETIRED), ("com.microsoft", _MICROSOFT))
    for op_types, entries in table.items()
    for op_type in op_types.split()
}

UNCHECKED_OPS = ("Constant", "LayerNormalization", "SimplifiedLayerNormalization")
"""ONNX Runtime lets these have any attribute, so files may rely on that."""
# ONNX keeps names that start so for tools' own notes, which have no bearing on a result.
_INTERNAL_PREFIX = "__"


def attributes_of(node: Message, opset: int) -> list[str]:
    """The attributes of an op that has a rule. `opset` is the version of ONNX's own domain."""
    names = []
    for entry in _ENTRIES.get((domain_of(node), node.op_type), ()):
        name, _, removed_in = entry.partition("<")
        name, _, added_in = name.partition(">=")
        if (not added_in or opset >= int(added_in)) and (not removed_in or opset < int(removed_in)):
            names.append(name)
    return names


def refuse_unknown_attributes(node: Message, known: Collection[str], opset: int) -> None:
    if node.op_type in UNCHECKED_OPS:
        return
    for attribute in node.attribute:
        if attribute.name not in known and not str(attribute.name).startswith(_INTERNAL_PREFIX):
            where = "" if domain_of(node) else f" in opset {opset}"
            listing = ", ".join(sorted(known)) or "none"
            raise InvalidArgumentError(f"there is no attribute {attribute.name!r}{where}. It has {listing}.")
