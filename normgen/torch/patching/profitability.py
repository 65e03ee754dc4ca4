"""Whether an op would make a model faster, judged from the call alone. The figures are an H100's."""

from math import ceil, prod

from torch import Tensor

from normgen.torch.patching.translation import Translation

# Microseconds of the host's time, forward and backward, in the middle of a model.
_OP = 105
_PYTORCH = {"view": 10, "layer_norm": 55, "rms_norm": 55}
_PYTORCH |= dict.fromkeys(("batch_norm", "group_norm", "instance_norm", "local_response_norm"), _OP)
_ANY_OTHER = 25

# The layers around a norm keep the GPU busy for about 0.06 ps x elements x (width + ELEMENTWISE_WIDTH).
# At BUSY_WORK that is 0.75 ms, which is about what a slow host needs to issue them.
ELEMENTWISE_WIDTH, BUSY_WORK = 800, 12_500_000_000


def fewest_elements(translation: Translation, first: Tensor) -> int:
    """An op that costs the host more than the original gains only if the step waits for the GPU."""
    if (
        translation.spec is None
        or sum(_PYTORCH.get(name, _ANY_OTHER) for name in translation.operators) >= _OP
    ):
        return 0
    width = prod(first.shape[place] for place in translation.spec.reduced)
    return ceil(BUSY_WORK / (width + ELEMENTWISE_WIDTH))
