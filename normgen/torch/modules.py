"""PyTorch's norm modules with only the computation replaced, so constructors and state dicts are theirs."""

from typing import Any

from torch import Tensor, nn

from normgen.torch import functional


def _get(module: nn.Module, registry: dict[str, Any], name: str) -> Any:
    """`module.<name>`. Python first fails to find a registered tensor, which takes a microsecond."""
    if type(module) in _OWN and name in registry and name not in module.__dict__:
        return registry[name]
    return getattr(module, name)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = _get(self, self._parameters, "weight"), _get(self, self._parameters, "bias")
        return functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, _get(self, self._parameters, "weight"), self.eps)


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = _get(self, self._parameters, "weight"), _get(self, self._parameters, "bias")
        return functional.group_norm(input, self.num_groups, weight, bias, self.eps)


class _BatchNorm:
    def forward(self: Any, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        momentum, buffers, mean, variance = self.momentum, self._buffers, None, None
        counts = self.training and self.track_running_stats
        if counts and (batches := _get(self, buffers, "num_batches_tracked")) is not None:
            batches.add_(1)
            if momentum is None:  # the plain average of all batches
                momentum = 1 / float(batches)
        if counts or not self.training:
            mean, variance = _get(self, buffers, "running_mean"), _get(self, buffers, "running_var")
        uses_batch = self.training or (mean is None and variance is None)
        weight, bias = _get(self, self._parameters, "weight"), _get(self, self._parameters, "bias")
        return functional.batch_norm(
            input, mean, variance, weight, bias, uses_batch, momentum or 0.0, self.eps
        )


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    pass


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    pass


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    pass


class _InstanceNorm:
    # PyTorch's `forward` calls this, after its checks and with a batch axis added if there was none.
    def _apply_instance_norm(self: Any, input: Tensor) -> Tensor:
        uses_input = self.training or not self.track_running_stats
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        return functional.instance_norm(input, *tensors, uses_input, self.momentum or 0.0, self.eps)


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    pass


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    pass


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    pass


# A subclass may put a property in a tensor's place.
_OWN = frozenset({LayerNorm, RMSNorm, GroupNorm, BatchNorm1d, BatchNorm2d, BatchNorm3d})
