"""What gradscope knows about torch's operations, by the name of a call or of an autograd node. It imports no torch."""

from __future__ import annotations

import enum
import functools
import re
from dataclasses import dataclass


class Trait(enum.Flag):
    NONE = 0
    VIEW = enum.auto()  # the result shares its input's memory whenever it can
    MAY_ALIAS = enum.auto()  # it returns its input's memory when there is nothing to convert
    REARRANGES = enum.auto()  # it copies values to new memory without computing on them
    READS_FORM = enum.auto()  # it reports a shape, a type or a device, and returns no tensor
    INSPECTS = enum.auto()  # it reports where or how a tensor is stored, and no graph comes of it
    COPIES_FORM = enum.auto()  # it makes a tensor like its input, from none of the input's values
    READS_FIRST_ONLY = enum.auto()  # further tensors give only a shape or a type
    SETS_FLAG = enum.auto()  # its name ends in an underscore, yet it changes no value
    REFILLS = enum.auto()  # its in-place form does not read the values that it replaces
    DETACHES = enum.auto()  # the same memory, with no grad_fn
    COPIES_VALUES = enum.auto()  # it builds a tensor from data, and may drop the data's grad_fn
    LEAVES_TORCH = enum.auto()  # it returns Python numbers or an array
    CASTS = enum.auto()  # the result may have a type that cannot require grad
    ADDITIVE = enum.auto()
    NONFINITE_RESULT = enum.auto()  # finite inputs can give NaN or inf
    OVERFLOWS = enum.auto()  # it fails for extreme inputs or a zero divisor, and not outside a range
    SINGULAR = enum.auto()  # its backward can turn a finite gradient into NaN or inf
    MASKS = enum.auto()  # it can drop a NaN from its result, and then passes a zero gradient to it
    FLAT = enum.auto()  # it keeps a grad_fn, and its derivative is zero everywhere
    GATES = enum.auto()  # its derivative is zero for part of its range
    SAVES_RESULT = enum.auto()  # for its backward
    SAVES_NOTHING = enum.auto()


@dataclass(frozen=True)
class Op:
    name: str
    traits: Trait = Trait.NONE
    calls: tuple[str, ...] = ()  # other names under which it is called
    nodes: tuple[str, ...] = ()  # of its autograd nodes, where they are not its own name in CamelCase

    def has(self, traits: Trait) -> bool:
        """Whether it has any of these traits."""
        return bool(self.traits & traits)


def _each(names: str, traits: Trait) -> list[Op]:
    return [Op(name, traits) for name in names.split()]


SHARES_MEMORY = Trait.VIEW | Trait.MAY_ALIAS | Trait.DETACHES
_VIEW = Trait.VIEW | Trait.SAVES_NOTHING
_UNBOUNDED = Trait.NONFINITE_RESULT | Trait.SINGULAR

TABLE: tuple[Op, ...] = (
    Op("view", _VIEW, nodes=("View", "UnsafeView")),
    Op("reshape", _VIEW, nodes=("ReshapeAlias",)),
    Op("getitem", _VIEW),  # with slices and integers; with a tensor it is `index`
    Op("t", _VIEW, calls=("T", "mT")),
    Op("split", _VIEW, calls=("chunk",), nodes=("Split", "SplitWithSizes")),
    Op("narrow", _VIEW, nodes=("Slice",)),
    Op("as_strided", _VIEW, nodes=("AsStrided", "Alias")),
    *_each("flatten unflatten ravel squeeze unsqueeze transpose swapaxes movedim permute", _VIEW),
    *_each("select unbind expand diagonal unfold", _VIEW),
    *_each("view_as reshape_as expand_as", _VIEW | Trait.READS_FIRST_ONLY),
    *_each("contiguous cpu cuda float double half bfloat16", Trait.MAY_ALIAS),
    *_each("to type_as", Trait.MAY_ALIAS | Trait.READS_FIRST_ONLY | Trait.CASTS),
    Op("resize_as_", Trait.READS_FIRST_ONLY),
    *_each("long int short char byte bool type", Trait.CASTS),
    *_each("cat stack clone", Trait.REARRANGES | Trait.SAVES_NOTHING),
    *_each(
        "shape size dim ndim ndimension numel nelement __len__ dtype device get_device stride storage_offset"
        " element_size is_floating_point is_complex is_contiguous is_inference is_pinned is_shared is_conj is_neg",
        Trait.READS_FORM | Trait.SAVES_NOTHING,
    ),
    *_each(
        "zeros_like ones_like empty_like full_like rand_like randn_like randint_like"
        " new new_zeros new_ones new_empty new_full new_empty_strided",
        Trait.COPIES_FORM,
    ),
    *_each(
        "data_ptr untyped_storage __hash__ __dir__ has_names _is_view _has_compatible_shallow_copy_type", Trait.INSPECTS
    ),
    *_each("requires_grad_ detach_ share_memory_ rename_", Trait.SETS_FLAG),
    *_each("copy fill zero uniform random", Trait.REFILLS),
    *_each("detach data Variable", Trait.DETACHES | Trait.SAVES_NOTHING),
    *_each("tensor new_tensor as_tensor asarray", Trait.COPIES_VALUES),
    *_each("item tolist __float__ __int__ __complex__", Trait.LEAVES_TORCH),
    Op("numpy", Trait.LEAVES_TORCH | Trait.MAY_ALIAS, calls=("__array__",)),
    Op("add", Trait.ADDITIVE | Trait.SAVES_NOTHING, calls=("radd", "iadd")),
    Op("sub", Trait.ADDITIVE | Trait.SAVES_NOTHING, calls=("rsub", "isub"), nodes=("Sub", "Rsub")),
    *_each("sum mean neg", Trait.SAVES_NOTHING),
    *_each("relu sigmoid tanh", Trait.SAVES_RESULT | Trait.GATES),
    *_each("threshold hardtanh hardsigmoid hardswish clamp clamp_min clamp_max", Trait.GATES),
    Op("log_softmax", Trait.SAVES_RESULT),
    Op("softmax", Trait.SAVES_RESULT | Trait.OVERFLOWS),
    Op(
        "div",
        _UNBOUNDED | Trait.OVERFLOWS,
        calls=("divide", "true_divide", "truediv", "rtruediv", "itruediv", "rdiv", "idiv"),
    ),
    *_each("exp reciprocal", _UNBOUNDED | Trait.OVERFLOWS | Trait.SAVES_RESULT),
    *_each("sqrt rsqrt", _UNBOUNDED | Trait.SAVES_RESULT),
    *_each("log log2 log10 log1p logit pow acos asin acosh atanh std var", _UNBOUNDED),
    Op("inverse", _UNBOUNDED, nodes=("LinalgInvEx",)),
    Op("tan", Trait.SINGULAR | Trait.SAVES_RESULT),
    Op("cdist", Trait.SINGULAR, nodes=("Cdist", "EuclideanDist")),
    *_each(
        "xlogy atan2 expm1 std_mean norm pdist hypot logsumexp logaddexp logcumsumexp lgamma digamma erfinv angle"
        " prod cumprod ctc_loss binary_cross_entropy",
        Trait.SINGULAR,
    ),
    Op("index", Trait.MASKS),
    *_each("where masked_fill masked_select index_put nansum nan_to_num", Trait.MASKS),
    *_each("round sign floor ceil trunc poisson", Trait.FLAT),
    *_each("normal bernoulli", Trait.FLAT | Trait.REFILLS),
)

# The names of calls that can move information between positions or samples.
RESHAPES = ("view", "reshape", "view_as", "reshape_as", "unflatten", "flatten")
TILINGS = ("repeat", "tile")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")
ATTENTION = ("multi_head_attention_forward", "scaled_dot_product_attention")
SOFTMAXES = ("softmax", "log_softmax", "softmin", "gumbel_softmax")
MATRIX_PRODUCTS = ("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "baddbmm", "einsum", "spmm", "_sparse_mm")

_SINGULAR_FAMILIES = ("linalg_", "cholesky", "special_")
_ROUNDED_DIVISIONS = ("DivBackward2", "DivBackward3")
_AUGMENTED = frozenset(
    {"setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"}
    | {"ilshift", "irshift"}
)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


_BY_CALL = {name: op for op in TABLE for name in (op.name, *op.calls)}
_BY_NODE = {name: op for op in TABLE for name in (op.name, *map(_snake_case, op.nodes))}


def of_call(name: str) -> Op:
    """The operation of a function, method or attribute. `div`, `div_` and `__itruediv__` are all `div`."""
    return _BY_CALL.get(name) or _BY_CALL.get(name.strip("_")) or Op(name.strip("_"))


@functools.cache
def of_node(node: str) -> Op:
    """The operation of an autograd node, such as `SqrtBackward0`."""
    name = node_name(node)
    if node in _ROUNDED_DIVISIONS:
        return Op(name, Trait.FLAT)
    if name in _BY_NODE:
        return _BY_NODE[name]
    return Op(name, Trait.SINGULAR if name.startswith(_SINGULAR_FAMILIES) else Trait.NONE)


def node_stem(node: str) -> str:
    """`LogSoftmax` for `LogSoftmaxBackward0`."""
    return re.sub(r"Backward\d*$", "", node.rpartition("::")[2])


def node_name(node: str) -> str:
    """`log_softmax` for `LogSoftmaxBackward0`."""
    return _snake_case(node_stem(node))


def writes_in_place(name: str) -> bool:
    """Whether a call of this name changes the values of its first argument: `mul_`, `__imul__` or `imul`."""
    if name.strip("_") in _AUGMENTED:
        return True
    return name.endswith("_") and not name.endswith("__") and not of_call(name).has(Trait.SETS_FLAG)
