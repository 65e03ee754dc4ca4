"""The ops that several test files share."""

LAYER_NORM = """op layer_norm(x: [..., D], weight: [D] = 1, bias: [D] = 0, eps = 1e-5) -> y {
    y = (x - mean(x, D)) * rsqrt(var(x, D) + eps) * weight + bias
}"""

RMS_NORM = """op rms_norm(x: [..., D], weight: [D] = 1, eps = 1e-6) -> y {
    y = x * rsqrt(mean(x * x, D) + eps) * weight
}"""

ADD_RMS_NORM = """op add_rms_norm(x: [..., D], residual: [..., D], weight: [D], eps = 1e-6) -> (
    y, h: like(residual)
) {
    h = cast(x + residual, residual)
    y = h * rsqrt(mean(h * h, D) + eps) * weight
}"""

RMS_NORM_FP8 = """op rms_norm_fp8(x: [..., D], weight: [D]) -> (y: f8e4m3[..., D], scale: f32[..., 1]) {
    h = x * rsqrt(mean(x * x, D) + 1e-6) * weight
    scale = detach(maximum(max(abs(h), D), 1e-12) / 448)
    y = h / scale
}"""

BATCH_NORM = "norm batch_norm { kind: batch }"
STATELESS_BATCH_NORM = "norm batch_norm { kind: batch; mode: stateless }"
EVAL_BATCH_NORM = "norm batch_norm_eval { kind: batch; mode: eval }"
GROUP_NORM = "norm group_norm { kind: group }"

EMBED = "op embed(table: [V, D], ids: int[...]) -> y: [..., D] { y = table[V = ids] }"
GATHER_LAST = "op pick_last(x: [A, K], i: int[A, J]) -> y: [A, J] { y = x[K = i] }"
