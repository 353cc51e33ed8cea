"""Families of torch's calls, by what they do to the shape and the meaning of their input. Names are `Op.name`."""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COPIES = _names(
    "clone contiguous detach data Variable to type type_as cpu cuda float double half bfloat16 long int bool"
    " tensor as_tensor"
)
RESHAPES = _names("view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze")
TRANSPOSES = _names("t transpose swapaxes movedim permute")
SELECTIONS = _names(
    "getitem select narrow index_select split unbind expand expand_as repeat repeat_interleave tile flip roll"
)
JOINS = _names("cat concat concatenate stack vstack hstack")
AVERAGES = _names(
    "mean nanmean interpolate avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d"
    " adaptive_avg_pool3d"
)
SUMS = _names("sum nansum mean nanmean")
DROPOUTS = _names("dropout dropout1d dropout2d dropout3d feature_dropout alpha_dropout feature_alpha_dropout")
LAYERS = _names("linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
MATRIX_PRODUCTS = _names("matmul rmatmul mm bmm addmm einsum")
CLAMPS = _names("clamp clamp_min clamp_max clip")
COMPARISONS = _names("eq ne lt le gt ge")

# Losses that compare each element of one tensor with the same element of another, and broadcast them if they can.
ELEMENTWISE_LOSSES = _names(
    "mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss gaussian_nll_loss kl_div hinge_embedding_loss"
    " margin_ranking_loss soft_margin_loss multilabel_soft_margin_loss binary_cross_entropy"
    " binary_cross_entropy_with_logits"
)
LOSSES = ELEMENTWISE_LOSSES | _names("cross_entropy nll_loss ctc_loss multi_margin_loss")

# Elementwise calls. A penalty on an error is built from the first family, and a kernel or a hinge needs the second.
ARITHMETIC = _names(
    "add sub subtract mul multiply rmul imul div neg negative pow ipow square abs absolute lerp addcmul addcdiv"
    " where broadcast_tensors zeros_like ones_like full_like"
)
NONLINEARITIES = CLAMPS | _names(
    "exp expm1 log log2 log10 log1p sqrt rsqrt reciprocal rpow relu leaky_relu softplus sigmoid log_sigmoid tanh"
    " sin cos cosh sign maximum minimum max min xlogy logaddexp nan_to_num"
)
ELEMENTWISE = ARITHMETIC | NONLINEARITIES | COMPARISONS | ELEMENTWISE_LOSSES
