"""`trace` on real code. Each entry agrees with PyTorch at two sizes, unless it is listed as left."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import normgen
from normgen.torch import trace
from tests.offload.support import DEVICE
from tests.translation.corpus import CORPUS, NAMED, SIZES
from tests.translation.support import AGREED, copy_of, verdict

# Those that `trace` refuses, or whose op refuses the second size, with a part of the message.
LEFT = {
    "loss_jev.JevForDecisionLoss": "value in Python",
    "gpse.cosim_col_sep": "value in Python",
    "transformer_wan_animate_2.rope_apply": "value in Python",
    "visnet.VecLayerNorm": "value in Python",
    "kimi_k25.Kimi_K25VisionPositionEmbeddings": "depends on the data",
    "_scatter.scatter_argmax": "depends on the data",
    "transformer_hidream_image.HiDreamImageEmbedND": "float64",
    "ltx2_diffusion_decoder.LTX2VideoVaeRotaryPosEmbed3D": "float64",
    "transformer_flux2.Flux2PosEmbed": "float64",
    "transformer_kandinsky_s2v.KandinskyS2VRoPE3D": "neither passed",
    "_segment.segment_logsumexp": "counts that are a tensor",
    "nemotron_h_omni.compute_retention_mask": "not factors",
    # These take the first size alone.
    "quantile.QuantileAggregation": "one name is one size",
    "tvp.TvpFramePadPrompter": "one name is one size",
    "timm.pos_embed_sincos.FourierEmbed": "one name is one size",
    "_scatter.group_argsort": "one name is one size",
    "autoencoder_kl_mochi.MochiChunkedGroupNorm3D": "only if",
    "timm.naflexvit.batch_patchify": "only if",
}
# Those that fail in plain PyTorch before this version of their library.
SINCE = {"timm.pos_embed_sincos.RotaryEmbeddingCat": ("timm", "1.0.31")}
QUICK = [*NAMED, *CORPUS[len(NAMED) :: 24]]


def name_of(entry):
    module, _, name = entry.path.partition(":")
    library = "timm." * module.startswith("timm")
    return f"{library}{module.rpartition('.')[2].removeprefix('modeling_')}.{name.rpartition('.')[2]}"


def has_tensor(argument):
    return any(map(torch.is_tensor, tree_leaves(argument)))


def without_tensors(result):
    return [each for each in tree_leaves(result) if not torch.is_tensor(each)]


def check(callee, entry):
    """Raises `normgen.Error` if it is left."""
    is_module = isinstance(callee, nn.Module)
    owned = dict([*callee.named_parameters(), *callee.named_buffers()]) if is_module else {}
    examples = tree_map_only(torch.Tensor, lambda of: copy_of(of, DEVICE), entry.at(SIZES[0]))
    op = trace(copy.deepcopy(callee).to(DEVICE) if is_module else callee, *examples)
    for sizes in SIZES:
        arguments = entry.at(sizes)

        def filled(tensors, arguments=arguments):
            rest = iter(tensors)
            return tree_map_only(torch.Tensor, lambda _: next(rest), arguments), list(rest)

        def code(*tensors):
            given, state = filled(tensors)
            given = tuple(torch.device("cpu") if isinstance(of, torch.device) else of for of in given)
            if is_module:
                return torch.func.functional_call(callee, dict(zip(owned, state, strict=True)), given)
            return callee(*given)

        def call(*tensors):
            given, state = filled(tensors)
            return op(*filter(has_tensor, given), *state)

        call.__doc__ = op.__doc__
        tensors = [*filter(torch.is_tensor, tree_leaves(arguments)), *owned.values()]
        ours, theirs = call(*(copy_of(of, DEVICE) for of in tensors)), code(*map(copy_of, tensors))
        assert without_tensors(ours) == without_tensors(theirs)
        assert verdict(call, code, tensors, DEVICE) == AGREED


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "entry",
    [pytest.param(of, id=name_of(of), marks=() if of in QUICK else pytest.mark.thorough) for of in CORPUS],
)
def test_real_code_agrees_at_two_sizes(entry):
    torch.manual_seed(0)
    if since := SINCE.get(name_of(entry)):
        pytest.importorskip(*since)
    try:
        callee = entry.load()
    except (ImportError, AttributeError):
        pytest.skip(f"the installed version has no {entry.path}")
    is_scripted = isinstance(callee, torch.jit.ScriptFunction)  # in some versions
    if (reason := "TorchScript" if is_scripted else LEFT.get(name_of(entry))) is None:
        check(callee, entry)
    else:
        with pytest.raises(normgen.Error, match=reason):
            check(callee, entry)


def test_nine_in_ten_are_taken():
    names = set(map(name_of, CORPUS))
    assert len(names) == len(CORPUS) >= 100
    assert LEFT.keys() <= names - set(map(name_of, NAMED)) and len(LEFT) <= len(CORPUS) / 10
