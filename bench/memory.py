"""The memory that an operator saves for its backward pass."""

import torch


def measure_saved_megabytes(function, tensors, options):
    """Return the megabytes that autograd saves in `function(*tensors, **options)`, each storage once."""
    storages = {}  # by address; the references prevent the reuse of an address

    def record_storage(tensor):
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        function(*(tensor.detach().requires_grad_() for tensor in tensors), **options)
    return sum(storage.nbytes() for storage in storages.values()) / 1e6
