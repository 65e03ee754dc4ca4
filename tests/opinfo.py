"""PyTorch's own descriptions of its operators, with their sample inputs."""

import torch


def all_infos():
    with torch.backends.__allow_nonbracketed_mutation():  # or the import locks those flags for later tests
        from torch.testing._internal.common_methods_invocations import op_db

    return op_db
