"""Writes a `norm` or a `gather` out as the text of an `op`."""

from typing import Any, NamedTuple

from normgen.diagnostics import Code, Diagnostics, Mistake, listing
from normgen.frontend import options, syntax

_OVER_AXES = ("layer", "rms")
_PER_CHANNEL = ("batch", "group", "instance")
_NORM_KEYS: dict[str, options.Reader] = {
    "kind": options.one_of(*_OVER_AXES, *_PER_CHANNEL),
    "axes": options.positions,
    "channel": options.position,
    "groups": options.count,
    "mode": options.one_of("train", "eval", "stateless"),
    "momentum": options.number(0, 1, "a number from 0 to 1"),
    "eps": options.number(0, wanted="a small number, 0 or more, such as `1e-5`"),
    "affine": options.affine,
    "weight_offset": options.number(),
    "residual": options.one_of("true", "after", "false"),
    "residual_bias": options.flag,
    "post_ln": options.flag,
    "activation": options.one_of("relu", "silu", "gelu", "gelu_tanh", "none"),
}
_KINDS_WITH_KEY = {
    "axes": _OVER_AXES,
    "channel": _PER_CHANNEL,
    "groups": ("group",),
    "mode": ("batch",),
    "momentum": ("batch",),
}
_RMS_DEFAULTS = {"eps": 1e-6, "affine": frozenset({"weight"})}
_LINE_WIDTH = 100


class _Norm(NamedTuple):
    kind: str = "layer"
    axes: frozenset[int] = frozenset({-1})
    channel: int = 1
    groups: int = 32
    mode: str = "train"
    momentum: float = 0.1
    eps: float = 1e-5
    affine: frozenset[str] = frozenset({"weight", "bias"})
    weight_offset: float = 0
    residual: str = "false"
    residual_bias: bool = False
    post_ln: bool = False
    activation: str = "none"

    @property
    def has_state(self) -> bool:
        return self.kind == "batch" and self.mode != "stateless"


class _Axes(NamedTuple):
    data: str  # the shape of `x`
    weight: str  # the shape of `weight`
    reduced: str  # a reduction's arguments


def expand_short_form(form: syntax.ShortForm, diagnostics: Diagnostics) -> str | None:
    """The text of the op, or None once the form's mistakes are reported."""
    earlier = len(diagnostics.mistakes)
    is_norm = form.keyword == "norm"
    given = options.read_options(form, _NORM_KEYS if is_norm else {"dim": options.position}, diagnostics)
    if len(diagnostics.mistakes) > earlier or not form.is_whole:
        return None
    text = _expand_norm(form, given, diagnostics) if is_norm else _expand_gather(form, given, diagnostics)
    return text if len(diagnostics.mistakes) == earlier else None


def _expand_gather(form: syntax.ShortForm, given: dict[str, Any], diagnostics: Diagnostics) -> str | None:
    if "dim" not in given:
        fix = "give the position of the axis to gather along, as in `dim: 1`"
        diagnostics.add(Mistake(Code.BAD_OPTION, "a gather needs `dim`", form.name.span, fix))
        return None
    source, result = (_shape(_slots({given["dim"]: axis})) for axis in "KJ")
    return _op_text(
        form.name.text, [f"x: {source}", f"index: int{result}"], [f"y: {result}"], ["y = x[K = index]"]
    )


def _expand_norm(form: syntax.ShortForm, given: dict[str, Any], diagnostics: Diagnostics) -> str:
    norm = _Norm(**(_RMS_DEFAULTS | given if given.get("kind") == "rms" else given))
    for option in form.options:
        key = option.key.text.lower()
        if key in _KINDS_WITH_KEY and norm.kind not in _KINDS_WITH_KEY[key]:
            fix = f"remove it, or set `kind` to {listing(_KINDS_WITH_KEY[key], 'or')}"
            diagnostics.add(
                Mistake(Code.BAD_OPTION, f"`kind: {norm.kind}` has no `{key}`", option.key.span, fix)
            )
        if key == "weight_offset" and norm.weight_offset and "weight" not in norm.affine:
            fix = "remove it, or add `weight` to `affine`"
            diagnostics.add(Mistake(Code.BAD_OPTION, "there is no weight to offset", option.key.span, fix))
    axes = _axes(norm)
    outputs, stream = _stream(norm)
    statements = _formula(norm, axes.reduced) + stream + _updates(norm, axes.reduced)
    return _op_text(form.name.text, _arguments(norm, axes), outputs, statements)


def _slots(named: dict[int, str]) -> list[str]:
    """A shape with these names at these positions, `...` between its two ends and names for the gaps."""
    front = [named.get(at, "N" if at == 0 else f"A{at}") for at in range(max(named) + 1)]
    back = [named.get(at, f"Z{-at}") for at in range(min(named), 0)]
    return [*front, "...", *back]


def _shape(slots: list[str]) -> str:
    return f"[{', '.join(slots)}]"


def _axes(norm: _Norm) -> _Axes:
    if norm.kind in _OVER_AXES:
        places = sorted(norm.axes, key=lambda at: (at < 0, at))
        names = ["D"] if len(places) == 1 else [f"D{number}" for number in range(len(places))]
        return _Axes(_shape(_slots(dict(zip(places, names, strict=True)))), _shape(names), ", ".join(names))
    channel = "(groups K)" if norm.kind == "group" else "C"
    kept = {norm.channel: channel} if norm.kind == "batch" else {0: "N", norm.channel: channel}
    slots = _slots(kept)
    reduced = ["K"] * (norm.kind == "group") + [slot for slot in slots if slot not in kept.values()]
    return _Axes(_shape(slots), _shape([channel]), ", ".join(reduced))


def _arguments(norm: _Norm, axes: _Axes) -> list[str]:
    present = {
        f"x: {axes.data}": True,
        f"residual: {axes.data}": norm.residual != "false",
        # A weight that is left out scales by 1, whatever its offset.
        f"weight: {axes.weight} = {1 - norm.weight_offset}": "weight" in norm.affine,
        f"bias: {axes.weight} = 0": "bias" in norm.affine,
        f"residual_bias: {axes.weight}": norm.residual_bias,
        f"running_mean: {axes.weight}": norm.has_state,
        f"running_var: {axes.weight}": norm.has_state,
        f"groups = {norm.groups}": norm.kind == "group",
        f"momentum = {norm.momentum}": norm.has_state and norm.mode == "train",
        f"eps = {norm.eps}": True,
    }
    return [argument for argument, is_present in present.items() if is_present]


def _formula(norm: _Norm, over: str) -> list[str]:
    h = "h" if norm.residual == "true" else "x"
    statements = ["h = cast(x + residual, residual)"] if h == "h" else []
    if norm.kind == "rms":
        statements += [f"rstd = rsqrt(mean({h} * {h}, {over}) + eps)"]
        y = f"{h} * rstd"
    elif norm.has_state and norm.mode == "eval":
        statements += ["rstd = rsqrt(running_var + eps)"]
        y = f"({h} - running_mean) * rstd"
    else:
        statements += [f"mean = mean({h}, {over})", f"var = var({h}, {over})", "rstd = rsqrt(var + eps)"]
        y = f"({h} - mean) * rstd"
    if "weight" in norm.affine:
        y += f" * ({norm.weight_offset} + weight)" if norm.weight_offset else " * weight"
    if "bias" in norm.affine:
        y += " + bias"
    if norm.residual == "after":
        y += " + residual"
    return [*statements, f"y = {y}" if norm.activation == "none" else f"y = {norm.activation}({y})"]


def _stream(norm: _Norm) -> tuple[list[str], list[str]]:
    """The outputs, and the statement for the stream if it needs one."""
    carried = "y" if norm.post_ln else "h" if norm.residual == "true" else "x"
    like = ": like(residual)" if carried == "h" else ""
    if norm.residual_bias:
        return ["y", f"stream{like}"], [f"stream = {carried} + residual_bias"]
    return (["y", f"h{like}"] if carried == "h" else ["y"]), []


def _updates(norm: _Norm, over: str) -> list[str]:
    if not norm.has_state or norm.mode != "train":
        return []
    return [
        f"n = size({over})",
        "running_mean <- (1 - momentum) * running_mean + momentum * mean",
        "running_var <- (1 - momentum) * running_var + momentum * var * n / maximum(n - 1, 1)",
    ]


def _op_text(name: str, arguments: list[str], outputs: list[str], statements: list[str]) -> str:
    returns = outputs[0] if len(outputs) == 1 else f"({', '.join(outputs)})"
    header = f"op {name}({', '.join(arguments)}) -> {returns} {{"
    if len(header) > _LINE_WIDTH:
        header = f"op {name}(\n    " + ",\n    ".join(arguments) + f"\n) -> {returns} {{"
    return "\n".join([header, *(f"    {statement}" for statement in statements), "}"])
