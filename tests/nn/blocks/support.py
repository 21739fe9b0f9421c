"""What the tests of blocks and networks share."""

import torch


def assert_same_values_and_gradients(actual, expected, *inputs):
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, upstream) for out in (actual, expected)))


def saved_bytes(function, *arguments):
    """The size of the distinct buffers that a call keeps for its backward pass."""
    storages = {}

    def record(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        function(*arguments)
    return sum(storage.nbytes() for storage in storages.values())
