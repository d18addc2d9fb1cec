"""Plain PyTorch forms of lossd.torch's modules, to train beside them."""

import copy

import torch

import definitions
import lossd.torch as lt


class Head(torch.nn.Module):
    """Older releases of PyTorch have no LinearCrossEntropyLoss."""

    def __init__(self, inputs, classes, bias=False, weight=None, **options):
        super().__init__()
        self.linear = torch.nn.Linear(inputs, classes, bias)
        self.register_buffer("weight", weight)
        self.options = options

    def forward(self, input, target):
        layer = self.linear
        return definitions.linear_cross_entropy(
            input, layer.weight, target, layer.bias, weight=self.weight, **self.options
        )


class Triplet(torch.nn.Module):
    def forward(self, input, target):
        return definitions.batch_hard_triplet_loss(input, target, 0.3, "mean")


class Collection(torch.nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.tables = torch.nn.Module()
        self.tables._modules.update({n: local(t) for n, t in ours.tables.named_children()})

    def forward(self, values, keys, lengths, joined):
        assert joined
        lengths = lengths.view(len(keys), -1)
        features = zip(keys, values.split(lengths.sum(1).tolist()), lengths, strict=True)
        tables = self.tables._modules
        return torch.cat([tables[key](ids, own.cumsum(0) - own) for key, ids, own in features], 1)


def local(ours):
    match ours:
        case lt.nn.Embedding():
            return torch.nn.Embedding(*ours.weight.shape, ours.padding_idx)
        case lt.nn.EmbeddingBag():
            return torch.nn.EmbeddingBag(*ours.weight.shape, mode=ours.mode)
        case lt.nn.Linear():
            return torch.nn.Linear(ours.in_features, ours.out_features, ours.bias is not None)
        case lt.nn.LinearCrossEntropyLoss():
            sizes = ours.linear.in_features, ours.num_classes, ours.linear.bias is not None
            names = ["reduction", "label_smoothing", "normalize", "arc_margin", "logit_scale"]
            options = {name: getattr(ours, name) for name in names}
            return Head(*sizes, ours.weight, **options)
        case lt.nn.BatchHardTripletLoss():
            return Triplet()
        case lt.nn.EmbeddingBagCollection():
            return Collection(ours)
    return ours


def twin(build):
    """A model from `build`, and a local one with the same weights, tied as they are."""
    ours = build()
    theirs = copy.deepcopy(ours)
    for name, child in theirs.named_children():
        setattr(theirs, name, local(child))
    first = {}
    for name, parameter in ours.named_parameters(remove_duplicate=False):
        module, _, attribute = name.rpartition(".")
        shared = first.setdefault(parameter, theirs.get_parameter(name))
        setattr(theirs.get_submodule(module), attribute, shared)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def assert_near(ours, theirs):
    """Within 1e-5 of each tensor's largest element."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    for got, expected in zip(ours, theirs, strict=True):
        expected = torch.as_tensor(expected).detach()
        bound = 1e-5 * expected.abs().max().item()
        torch.testing.assert_close(
            torch.as_tensor(got).detach().clone(), expected, rtol=0, atol=bound
        )
