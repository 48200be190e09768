"""Every reason for which a region stops or is declined: its code, its words, and what a user can do about it."""

from __future__ import annotations

import enum

_TIMES = "about {ours:.0f} us, against Inductor's {inductor:.0f} us"

_NO_LOSS = None  # reports give no advice, and do not point at the op's line
_NO_REMEDY = ""  # they only point at it
_DOCTOR = "Run `fxfuse doctor`, which says what to fix."
_SETTING = "If that setting is not needed here, turn it off. See docs/settings.md."
NOT_FLOAT64 = "Compute it in float32, bfloat16 or float16."
OWN_LAYER = "Give the part that an activation follows its own linear layer."


class Reason(str):
    """A row's words with their blanks filled. It goes wherever text does, and remembers the row."""

    code: str


@enum.unique
class Why(enum.Enum):
    """A row is `CODE = words, advice`. Calling it fills the blanks in its words: `Why.DTYPE(dtype=torch.float64)`."""

    # The device
    NOT_ON_GPU = (
        "its tensors are on {device}, and the kernels need an NVIDIA GPU",
        'Move the model to an NVIDIA GPU. With none, fxfuse.explain(model, gpu="H100") predicts the gain.',
    )
    OLD_GPU = "{gpu} is {architecture}, and the kernels need sm_80 or later", _NO_REMEDY
    NEEDS_HOPPER = "only Hopper's main loop takes 8-bit operands, or 16-bit ones for a float32 product", _NO_REMEDY
    EXPERTS_NEED_HOPPER = "only Hopper's main loop takes experts", _NO_REMEDY
    NO_FLOAT8 = "{gpu} has no instructions for 8-bit floats", _NO_REMEDY
    NO_NVRTC = "NVRTC could not be loaded ({error}); PyTorch's CUDA wheels bring it", _DOCTOR
    OLD_NVRTC = "NVRTC {nvrtc[0]}.{nvrtc[1]} is too old: the kernels need CUDA 12", _DOCTOR
    OLD_NVRTC_FOR_GPU = "NVRTC {nvrtc[0]}.{nvrtc[1]} is too old for {gpu}, which is {architecture}", _DOCTOR
    OLD_DRIVER = "the driver supports CUDA {cuda[0]}.{cuda[1]}, too old for kernels from NVRTC {nvrtc[0]}", _DOCTOR
    BUILD_FAILED = "its kernels could not be built: {error}", _DOCTOR

    # Options and settings
    FP32_NATIVE = (
        'the option fp32="native" leaves float32 products to cuBLAS',
        'Drop the option fp32="native".',
    )
    FP32_PRECISION = "the setting fp32_precision={mode!r} asks for a product that only cuBLAS has", _SETTING
    FP16_SUMS = "the setting allow_fp16_accumulation asks for sums in float16, which only cuBLAS has", _SETTING
    NO_SPLIT_K = "a setting forbids splitting K in {dtype}, and the kernels' order of sums varies", _SETTING
    EXACT_BITS = "Inductor's setting {option} asks for particular bits, which a region would change", _SETTING

    # Whether it pays
    DOES_NOT_PAY = "it would not pay: " + _TIMES, _NO_LOSS
    SLOW_SWEEPS = "the kernels that would follow its matmul are slower than Inductor's", _NO_LOSS
    MIGHT_LOSE = (
        "its sizes are dynamic, and it might lose at {shape}: " + _TIMES,
        "Compile with dynamic=False, or rule such sizes out with mark_dynamic(x, 0, min=..., max=...).",
    )
    SAVES_NO_TRAFFIC = "it would save no memory traffic, as Inductor fuses the same work into its next kernel", _NO_LOSS
    BARE_PRODUCT = "nothing after it can be fused, and cuBLAS is as fast on the bare product", _NO_LOSS
    SHORT_K = "a float32 product with K = {k} gains nothing from tensor cores, and would lose its last bits", _NO_REMEDY

    # Limits
    TOO_MANY_NODES = "a region stops growing at {nodes} nodes, or at {inputs} side inputs", _NO_REMEDY
    TOO_MANY_VALUES = "a region may have up to {values} values, and {tensors} inputs and outputs", _NO_REMEDY
    TOO_MANY_PRODUCTS = "a region holds one matmul, or two that share their left operand", _NO_REMEDY
    TOO_LARGE = "the kernels take dimensions up to {limit}, and tensors of up to 2^40 elements", _NO_REMEDY
    HALVES_WIDTH = "its groups of {columns} columns, whose halves it combines, divide no tile", _NO_REMEDY
    SHARED_MEMORY = "the epilogue needs more shared memory than a CTA has", _NO_REMEDY

    # The product
    PRODUCT_DTYPE = "a product of {operands} into {result} is not supported", NOT_FLOAT64
    SCALING = "its scales are not float32 numbers for each tensor, row or column", _NO_REMEDY
    NOT_ROUTED = "it does not divide its rows among experts; the gradient of their weights divides K", _NO_LOSS
    TOO_MANY_EXPERTS = "a product may have up to {experts} experts", _NO_REMEDY
    INTEGER_PRODUCT = "its int32 result is needed as it is, and a region holds it only as float32", _NO_REMEDY
    NEEDS_GAPS = "a grouped matmul reads its result, whose rows would no longer be aligned", _NO_REMEDY
    EAGER_REFUSES = "PyTorch's own kernel refuses {what}, and gives the error", _NO_REMEDY
    EMPTY_PRODUCT = "the product is empty", _NO_LOSS
    UNUSED_PRODUCT = "nothing reads its result", _NO_LOSS
    ALPHA_OR_BETA = "its alpha is zero, or its alpha or beta is not a constant", _NO_REMEDY
    CANNOT_PAIR = "it cannot be computed together with the first product", _NO_REMEDY
    DATA_DEPENDENT_SIZE = "one of its sizes depends on the data", _NO_REMEDY

    # A consumer's place in the graph
    END_OF_GRAPH = "runs to the end of the graph", _NO_LOSS
    OWN_REGION = "it starts a region of its own", _NO_LOSS
    EARLIER_REGION = "it belongs to an earlier region", _NO_LOSS
    LATER_MATMUL = "it also reads a later matmul, whose region can take it", _NO_LOSS
    WIDENS_OPERAND = "it widens an operand that a later matmul can read as it is", _NO_LOSS
    DEPENDS_ON_REGION = "its other operand depends on this region, through ops outside it", _NO_LOSS
    AFTER_UNFINISHED = "it follows a reduction that Inductor finishes, across the samples", _NO_LOSS
    LARGER_DECLINED = "a region that held it was declined", _NO_LOSS
    TWICE_AS_WIDE = "it reads a tensor that is twice as wide as the product", _NO_LOSS
    RECOMPUTED = "Inductor can compute it in its next kernel, from fewer stored bytes", _NO_LOSS
    TOO_FAR = "it is more than {reach} nodes after the matmul", "Use the product nearer to where it is computed."
    CHANGED_IN_PLACE = (
        "a tensor is changed in place at or before it",
        "Move the in-place change after the matmul's consumers, or make it out of place.",
    )

    # Ops and their operands
    NOT_IN_TABLE = "it is not in the table", _NO_REMEDY
    OVERLOAD = "{op} is not supported", _NO_REMEDY
    DTYPE = "{dtype} is not supported", NOT_FLOAT64
    OP_DTYPE = "{op} is not supported on {dtypes}", _NO_REMEDY
    WRONG_OPERANDS = "{op} has the wrong operands", _NO_REMEDY
    ROUNDING_MODE = "division with a rounding mode is not supported", _NO_REMEDY
    OPERAND_TYPE = "{operand!r} is not supported as an operand", _NO_REMEDY
    DYNAMIC_FLOAT = "one of its operands is a Python float that changes between calls", "Pass the number as a tensor."

    # How a tensor lines up with the product
    OPERAND_AXIS = "its other operand varies along an axis that is not one of the product's", _NO_REMEDY
    OPERAND_MISALIGNED = "its other operand does not line up with the product", _NO_REMEDY
    OPERAND_COPIED = "its other operand would have to be copied to line up with the product", _NO_REMEDY
    REGROUPS = "it regroups elements across the rows and columns of the product", _NO_REMEDY
    DIFFERENT_PLACES = "it combines elements from different places of the product", _NO_REMEDY
    NO_COMMON_EXTENT = "{extents} do not broadcast together", _NO_REMEDY
    NO_BROADCAST = "{extent} does not broadcast to {to}", _NO_REMEDY
    SHARED_VALUE = "its result is the same for all samples", _NO_REMEDY
    SHARED_RESULT = "one of its results is the same for all samples", _NO_REMEDY

    # Reductions
    REDUCES_OUTSIDE = "the tensor that it reads comes from outside the region", _NO_REMEDY
    REDUCES_NO_AXIS = "it reduces no axis", _NO_REMEDY
    REDUCES_OTHER_AXIS = "it reduces an axis that is not one of the product's", _NO_REMEDY
    REDUCES_APART = (
        "it reduces columns that are not adjacent",
        "Order the layer's outputs so that those combined are adjacent.",
    )
    REDUCES_SOME_ROWS = "it reduces only some of the leading axes", _NO_REMEDY
    REDUCES_SAMPLES = "it reduces across samples", _NO_REMEDY
    REDUCES_EXPERTS = "it reduces across the rows of several experts", _NO_REMEDY
    NOT_ONE_AXIS = "{op} from {extent} to {to} is not a reduction along one axis", _NO_REMEDY
    DYNAMIC_GROUPS = "the size of its groups changes between calls", _NO_REMEDY
    DYNAMIC_CORRECTION = "its correction is not a constant", _NO_REMEDY
    SUM_DTYPE = "a sum in {dtype} is not supported", NOT_FLOAT64
    TWO_TENSORS = "{op} of two tensors is not supported under this name", _NO_REMEDY
    POOL_GAPS = "its windows overlap, are padded or leave gaps", _NO_REMEDY
    POOL_UNEVEN = "its windows do not divide the features evenly", _NO_REMEDY
    POOL_INDICES = "the indices of a wide pool are not supported", _NO_REMEDY

    # Indices
    NUMBERING_ORDER = "it numbers the elements in another order than the product does", _NO_REMEDY
    NUMBERING_RANGE = "it numbers the elements of rows that may be too long", _NO_REMEDY
    GATHER_SHAPE = "it gathers something other than one element of each row or column", _NO_REMEDY
    INDEX_SHAPE = "it indexes something other than one element of each row", _NO_REMEDY
    INDEX_DTYPE = "its index is not int64", _NO_REMEDY
    INDEX_MISALIGNED = "its index does not line up with the product", _NO_REMEDY
    WRONG_INDEX = "{op} has the wrong index", _NO_REMEDY

    # Slices
    WHOLE_AND_SLICE = "the whole product is needed besides its slice", OWN_LAYER
    SEVERAL_SLICINGS = "the product is sliced in several ways", OWN_LAYER
    PARTS_USED_APART = "the product is cut into parts that are used apart", OWN_LAYER
    SLICES_OVERLAP = "the two slices of the product overlap", _NO_REMEDY
    FAR_FROM_SLICE = "the product is also used far from its slice", _NO_REMEDY
    SLICE_OF_REDUCED = "it slices a value that depends on a reduction or on groups", _NO_REMEDY
    SLICE_ACROSS_AXES = "it slices across the rows and columns of the product", _NO_REMEDY
    SLICE_OF_EXPERTS = "it slices the rows that are dealt out to experts", _NO_REMEDY
    SLICE_SURROUNDINGS = "the memory around the slice is read too", _NO_REMEDY
    SLICE_COPIES = "moving the slice onto an operand would copy the operand", _NO_REMEDY
    SLICE_BOUNDS = "the bounds of the slice depend on this region", _NO_REMEDY
    SLICE_STEP = "the step of the slice changes between calls", _NO_REMEDY
    SLICE_NEGATIVE = "the start of the slice may be negative", _NO_REMEDY
    SLICE_CLAMPED = "the start of the slice may lie before the first element", _NO_REMEDY

    # Plain text, as from a user's own judge
    OTHER = "{text}", _NO_REMEDY

    def __init__(self, words: str, advice: str | None) -> None:
        self.words, self.advice = words, advice

    def __call__(self, **blanks: object) -> Reason:
        reason = Reason(self.words.format(**blanks))
        reason.code = self.name.lower()
        return reason


def code_of(reason: str) -> str:
    """The name of its row in lower case, which is what reports give."""
    return (reason if isinstance(reason, Reason) else Why.OTHER(text=reason)).code


def advice_for(code: str) -> str:
    """Empty where nothing can be done, or need be."""
    return Why[code.upper()].advice or ""


def is_loss(code: str) -> bool:
    return Why[code.upper()].advice is not _NO_LOSS
