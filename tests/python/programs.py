"""Random training programs, of what people and libraries do to a model and its optimizers.

Each action gets a Run and a generator of its own, and is the same code for lossd and for PyTorch.
"""

import collections
import copy
import io
import random

import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.swa_utils import AveragedModel

import lossd.torch as lt
from twins import Head

ROWS, WIDTH = 9, 4

# A large epsilon, or Adam would blow a rounding error in a gradient of zero up to a whole step.
OPTIMIZERS = [
    ("SGD", {"lr": 0.2}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.1}),
    ("Adagrad", {"lr": 0.1, "eps": 0.01, "lr_decay": 0.1, "initial_accumulator_value": 0.1}),
    ("Adam", {"lr": 0.05, "eps": 0.01, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.05, "eps": 0.01}),
]


def noise(draw, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(draw.getrandbits(32))) / 2


class Model(torch.nn.Module):
    def __init__(self, is_remote, sharded):
        super().__init__()
        nn, where = (lt.nn, {"sharded": sharded}) if is_remote else (torch.nn, {})
        self.table = nn.Embedding(ROWS, WIDTH, padding_idx=0, **where)
        self.bag = nn.EmbeddingBag(ROWS, WIDTH, **where)
        self.local = torch.nn.Linear(WIDTH, WIDTH)
        self.layer = nn.Linear(WIDTH, WIDTH, **where)
        self.head = (nn.LinearCrossEntropyLoss if is_remote else Head)(WIDTH, ROWS, **where)

    def forward(self, draw):
        ids = torch.tensor([[draw.randrange(ROWS) for _ in range(3)] for _ in range(4)])
        hidden = self.table(ids[:, 0]) + noise(draw, 4, WIDTH).requires_grad_()
        if draw.random() < 0.7:
            hidden = hidden + self.bag(ids)
        return self.head(self.layer(self.local(hidden).tanh()), ids[:, 1])


class Run:
    def __init__(self, is_remote, seed):
        draw = random.Random(seed)
        self.is_remote, self.sharded = is_remote, draw.random() < 0.3
        self.zeroes_first, self.to_none = draw.random() < 0.5, draw.random() < 0.7
        self.model = Model(is_remote, self.sharded)
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.copy_(noise(draw, *parameter.shape))
        self.average = self.stash = None
        new_optimizers(self, draw)

    def optimizer(self, draw, parameters):
        name, options = draw.choice(OPTIMIZERS)
        return getattr(lt.optim if self.is_remote else torch.optim, name)(parameters, **options)

    def pick(self, draw):
        return draw.choice(list(self.model.parameters()))

    def pick_state(self, draw):
        """An optimizer, and one of its parameters."""
        optimizer = draw.choice(self.optimizers)
        return optimizer, draw.choice([p for g in optimizer.param_groups for p in g["params"]])

    def zero_grad(self):
        self.model.zero_grad(self.to_none)
        for optimizer in self.optimizers:  # It may hold what has left the model.
            optimizer.zero_grad(self.to_none)


def iterate(run, draw, between=None):
    if run.zeroes_first:
        run.zero_grad()
    clips_each = draw.random() < 0.15
    for _ in range(draw.choice([1, 1, 2, 3])):
        run.model(draw).backward()
        if clips_each:
            clip_grad_norm_(run.model.parameters(), 0.3)
    if between:
        between(run, draw)
    if (chance := draw.random()) < 0.3:
        clip_grad_norm_(run.model.parameters(), 0.2, draw.choice([2, 2, 2, 1, "inf"]))
    elif chance < 0.4 and any(p.grad is not None for p in run.model.parameters()):
        clip_grad_value_(run.model.parameters(), 0.05)
    for optimizer in draw.sample(run.optimizers, len(run.optimizers)):
        optimizer.step()
    if not run.zeroes_first:
        run.zero_grad()


def iterate_with_a_change_before_the_step(run, draw):
    changes = [freeze, move_parameter, new_optimizers, reset_state, edit_gradient, change_options]
    iterate(run, draw, draw.choice(changes))


def throw_a_pass_away(run, draw):
    """As a GAN's generator does to its critic."""
    run.model(draw).backward()
    run.zero_grad()


def step_again(run, draw):
    """Without zero_grad(), so it may need a gradient that is gone."""
    run.model(draw).backward()
    draw.choice(run.optimizers).step()
    run.zero_grad()


def edit_gradient(run, draw):
    parameter, how = run.pick(draw), draw.randrange(4)
    if how == 0 or parameter.grad is None:
        parameter.grad = draw.choice([None, noise(draw, *parameter.shape)])
    elif how == 1:
        parameter.grad.div_(3)
    elif how == 2:
        parameter.grad[1:3] = 0
    else:
        parameter.grad.zero_()


def new_optimizers(run, draw):
    parameters = list(run.model.parameters())
    draw.shuffle(parameters)
    cut = draw.choice([len(parameters), len(parameters) - 1, 2])
    parts = [parameters[:cut], parameters[cut:]][: draw.choice([1, 2])]
    run.earlier = getattr(run, "optimizers", None)
    run.optimizers = [run.optimizer(draw, part) for part in parts if part]


def return_to_earlier_optimizers(run, _):
    if run.earlier:
        run.optimizers, run.earlier = run.earlier, run.optimizers
        run.zero_grad()


def change_options(run, draw):
    group = draw.choice(draw.choice(run.optimizers).param_groups)
    group["lr"] *= draw.choice([0.5, 1.2])
    group["weight_decay"] = draw.choice([0, 0.05])


def move_parameter(run, draw):
    """Out of its group, and perhaps into another."""
    parameter, optimizer, how = run.pick(draw), draw.choice(run.optimizers), draw.randrange(3)
    for each in run.optimizers:
        for group in each.param_groups:
            if len(group["params"]) == 1 and group["params"][0] is parameter:
                return
            group["params"] = [p for p in group["params"] if p is not parameter]
        each.state.pop(parameter, None)
    if "initial_accumulator_value" in optimizer.defaults:
        return  # Older releases of PyTorch make Adagrad's state only in its constructor.
    if how == 0:
        optimizer.add_param_group({"params": [parameter], "lr": 0.03})
    elif how == 1:
        optimizer.param_groups[0]["params"].append(parameter)


def reset_state(run, draw):
    optimizer, parameter = run.pick_state(draw)
    if "initial_accumulator_value" in optimizer.defaults:
        optimizer.state[parameter] = {"step": torch.tensor(2.0), "sum": torch.ones_like(parameter)}
    elif (how := draw.randrange(4)) == 0:
        optimizer.state.clear()
    elif how == 1:
        optimizer.state.pop(parameter, None)
    elif how == 2 or not run.stash or run.stash[0] is not optimizer:
        run.stash, optimizer.state = (optimizer, optimizer.state), collections.defaultdict(dict)
    else:
        run.stash, optimizer.state = None, run.stash[1]


def edit_state(run, draw):
    optimizer, parameter = run.pick_state(draw)
    states = [optimizer.state.get(parameter, {}), *optimizer.state_dict()["state"].values()]
    state, how = states[0], draw.randrange(4)
    if how == 0:  # Through a state_dict.
        for each in states[1:]:
            for name in each.keys() - {"step"}:
                each[name].mul_(0.5)
    for name in sorted(state) if how else ():
        if name == "step":
            state[name] += 1
        elif how == 1:
            state[name][:2].zero_()
        elif how == 2:
            state[name] = state[name] * 0.5
        else:
            state[name] = state[name].to("cpu").fill_(0.1)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def save_and_resume(run, draw):
    parts = [run.model, *run.optimizers]
    keep = draw.choice([through_a_file, copy.deepcopy, lambda live: live])
    saved = [keep(part.state_dict()) for part in parts]
    if draw.random() < 0.5:
        iterate(run, draw)
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)


def copy_all(run, _):
    run.zero_grad()
    run.model, run.optimizers = copy.deepcopy((run.model, run.optimizers))
    run.earlier = run.stash = None


def rebuild_on_the_meta_device(run, draw):
    saved = copy.deepcopy(run.model.state_dict())
    if any(len(tensor) > ROWS for tensor in saved.values()):
        return
    with torch.device("meta"):
        run.model = Model(run.is_remote, run.sharded)
    if assign := draw.random() < 0.5:
        saved = {key: tensor.clone() for key, tensor in saved.items()}  # Or ties would stay.
    else:
        run.model.to_empty(device="cpu")
    run.model.load_state_dict(saved, assign=assign)
    new_optimizers(run, draw)
    run.earlier = None


def cast(run, draw):
    run.model.zero_grad()
    run.model.to(draw.choice([torch.bfloat16, torch.float16])).float()


def freeze(run, draw):
    parameter = run.pick(draw)
    parameter.requires_grad_(not parameter.requires_grad)


def tie(run, draw):
    if run.model.head.linear.weight.shape == run.model.table.weight.shape:
        run.model.head.linear.weight = run.model.table.weight
        if draw.random() < 0.5:
            new_optimizers(run, draw)


def resize(run, draw):
    weight = draw.choice([run.model.table, run.model.bag]).weight
    run.model.zero_grad()
    weight.data = torch.cat([weight.data, noise(draw, 2, WIDTH)])
    new_optimizers(run, draw)
    run.average = run.earlier = None


def write_weights(run, draw):
    parameter, how = run.pick(draw), draw.randrange(5)
    if how == 0 and parameter.dim() == 2:  # An adapter is merged.
        parameter.data += noise(draw, len(parameter), 1) @ noise(draw, 1, WIDTH)
    elif how == 1:
        torch.nn.init.constant_(parameter, draw.random())
    elif how == 2:
        parameter.data[draw.randrange(WIDTH)].zero_()
    elif how == 3:
        parameter.data = parameter.data.clamp(-0.4, 0.4)
    else:
        for tensor in run.model.state_dict().values():
            tensor.mul_(0.9)


def average_weights(run, draw):
    shapes = [p.shape for p in run.model.parameters()]
    if run.average is None or shapes != [p.shape for p in run.average.parameters()]:
        run.average = AveragedModel(run.model)
    run.average.update_parameters(run.model)
    pairs = list(zip(run.model.parameters(), run.average.parameters(), strict=True))
    if (how := draw.randrange(3)) == 0:
        run.model.load_state_dict(run.average.module.state_dict())
    elif how == 1:  # For an evaluation, and back.
        before = [parameter.data for parameter, _ in pairs]
        for parameter, averaged in pairs:
            parameter.data = averaged.data.clone()
        for (parameter, _), data in zip(pairs, before, strict=True):
            parameter.data = data


def change_layout(run, draw):
    module, shards = draw.choice([run.model.bag, run.model.layer]), draw.random() < 0.5
    if run.is_remote:
        module.shard() if shards else module.place(None)


# How often each is drawn.
ACTIONS = {
    iterate: 8,
    iterate_with_a_change_before_the_step: 3,
    step_again: 0.1,
    **dict.fromkeys([throw_a_pass_away, new_optimizers, return_to_earlier_optimizers], 1),
    **dict.fromkeys([change_options, move_parameter, reset_state, edit_state, save_and_resume], 1),
    **dict.fromkeys([copy_all, rebuild_on_the_meta_device, cast, freeze, tie, resize], 0.7),
    **dict.fromkeys([write_weights, average_weights, change_layout], 1),
}


def draw_program(seed, length=14):
    draw = random.Random(seed)
    actions = [*draw.choices(list(ACTIONS), list(ACTIONS.values()), k=length), iterate]
    return [(action, draw.getrandbits(32)) for action in actions]
