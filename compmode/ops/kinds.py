"""ATen op families, by what they do to their values."""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They allocate, alias, or answer a question about metadata: there is no computed value to judge.
COMPUTES_NOTHING = _names("""
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided _efficientzerotensor
    _empty_affine_quantized _unsafe_view _reshape_alias lift lift_fresh resize resize_as _resize_output set
    record_stream is_pinned _pin_memory is_same_size is_set_to is_contiguous _has_same_storage_numel
    sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous size stride numel dim storage_offset
    is_non_overlapping_and_dense is_strides_like_format dense_dim sparse_dim _nnz is_coalesced
    _has_compatible_shallow_copy_type _fused_sdp_choice _use_cudnn_ctc_loss _use_miopen_ctc_loss
    _assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors _print _version
    prim::device prim::layout
""")

# Each output value is an input value or a zero, so the result must be exact.
MOVES = _names("""
    clone cat stack _chunk_cat repeat flip roll rot90 tril triu diag_embed block_diag embedding gather take
    index _unsafe_index index_select masked_select index_copy masked_scatter where slice_scatter
    select_scatter diagonal_scatter slice_backward select_backward diagonal_backward im2col pixel_shuffle
    pixel_unshuffle channel_shuffle native_channel_shuffle reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d max_unpool2d max_unpool3d unsafe_split
    unsafe_split_with_sizes split_with_sizes_copy split_copy unbind_copy view_copy t_copy transpose_copy
    permute_copy expand_copy squeeze_copy unsqueeze_copy narrow_copy diagonal_copy unfold_copy alias_copy
    as_strided_copy as_strided_scatter _reshape_alias_copy
    select_copy slice_copy lift_fresh_copy _local_scalar_dense neg complex conj_physical _conj_physical
    zero zeros zeros_like new_zeros ones ones_like new_ones eye _foreach_zero _foreach_neg
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d _lazy_clone
""")

# Continuous, and each output value is an input value: exact too, but the choice depends on the values.
SELECTS = _names("""
    relu maximum minimum fmax fmin amax amin aminmax max min cummax cummin sort topk kthvalue median nanmedian
    max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
    adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d
""")

# They move values, but may round a scalar or a value into the output's dtype on the way.
CASTS = _names("""
    _to_copy copy _copy_from _copy_from_and_resize _foreach_copy fill full full_like new_full scalar_tensor
    masked_fill index_fill constant_pad_nd clamp clamp_min clamp_max hardtanh _unsafe_masked_index
""")

MATMULS = _names("mm bmm mv dot vdot addmm addmv addbmm baddbmm")

# Rounding to a grid: the step functions in a quantizer.
QUANTIZES = _names("""
    floor ceil trunc round floor_divide _foreach_floor _foreach_ceil _foreach_trunc _foreach_round
    fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
""")

# Discontinuous, or defined by the dtype's own bits and limits. Widening would change what they mean.
STEPS = QUANTIZES | _names("""
    eq ne lt le gt ge equal allclose isin sign signbit heaviside copysign argmax argmin bucketize searchsorted
    nonzero nonzero_static count_nonzero any all isnan isinf isposinf isneginf logical_and logical_or
    logical_not logical_xor threshold threshold_backward hardtanh_backward hardshrink hardshrink_backward
    softshrink_backward nan_to_num nextafter frexp frac fmod remainder histc mode _unique _unique2 unique_dim
    unique_consecutive _foreach_sign _foreach_frac histogram _histogramdd_from_bin_cts
    _histogramdd_from_bin_tensors
""")
