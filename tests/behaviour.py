"""What a real forward pass says about order and roles.

`draft` follows operations to reach its answers. These checks share none of that: they walk the
autograd graph, and they disturb one module to see what moves.
"""

import re
from collections import defaultdict
from contextlib import ExitStack
from functools import partial

import torch
from tiny import tiny_tokens

from quantplan.model.experts import fused_parameters, is_experts
from quantplan.plan.grammar import EXPERT

OUTLETS = {"q": "o", "k": "o", "v": "o", "gate": "down", "up": "down"}


@torch.no_grad()
def run(model, tokens):
    return model(input_ids=tokens, use_cache=False).logits


def decoder_layers(model, prefixes):
    return [layer for prefix in prefixes for layer in model.get_submodule(prefix)]


def template(path, known):
    """`path` as `known` spells it, which may be with a placeholder for its number."""
    return path if path in known else re.sub(r"(?<=\.)\d+(?=\.)", EXPERT, path, count=1)


def matrices(layer):
    """Each module that is or holds matrices, with their paths in the order of use."""
    for path, module in layer.named_modules():
        if is_experts(module):
            names = [name for held in fused_parameters(module).values() for name in held]
            yield module, [f"{path}.{EXPERT}.{name}" for name in names]
        elif isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D":
            yield module, [path]


def check_order(model, prefixes, blocks):
    """Whatever feeds a module must lie in an earlier block."""
    block = {path: index for index, paths in enumerate(blocks) for path in paths}
    inputs, outputs = {}, {}

    def cut(layer, args, kwargs):
        layer_input = args[0] if args else kwargs.get("hidden_states")
        if isinstance(layer_input, torch.Tensor) and layer_input.grad_fn:
            outputs.setdefault(layer_input.grad_fn, None)

    def record(layer, paths, module, args, kwargs, output):
        first = (*args, *kwargs.values())[0]
        inputs.setdefault(module, (layer, paths[0], first.grad_fn))
        outputs[output.grad_fn] = (layer, paths[-1])

    with ExitStack() as hooks, torch.enable_grad():
        hooks.callback(model.requires_grad_, False)
        for layer in decoder_layers(model, prefixes):
            hooks.enter_context(layer.register_forward_pre_hook(cut, with_kwargs=True))
            for module, paths in matrices(layer):
                paths = [template(path, block) for path in paths]
                if paths[0] in block:
                    assert all(block[path] < block[paths[-1]] for path in paths[:-1])
                    hook = partial(record, layer, paths)
                    hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        model.requires_grad_()(input_ids=tiny_tokens(1), use_cache=False)

    edges = {
        (outputs[node][1], path)
        for layer, path, start in inputs.values()
        for node in _nearest(start, outputs)
        if outputs[node] and outputs[node][0] is layer
    }
    assert edges, "no module feeds another"
    assert not [(first, then) for first, then in edges if block[first] >= block[then]]


def _nearest(start, marked):
    seen, waiting = set(), [start]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if node in marked:
                yield node
            else:
                waiting += [earlier for earlier, _ in node.next_functions]


@torch.no_grad()
def check_roles(model, prefixes, plan):
    """Disturb each tagged projection, and watch the input of the `o` or `down` that follows."""
    calls, layouts, outlets, reached = {}, set(), set(), set()

    def record(module, args, kwargs):
        calls.setdefault(module, (args, kwargs))

    layers = decoder_layers(model, prefixes)
    with ExitStack() as hooks:
        for module in (module for layer in layers for module in layer.modules()):
            hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        run(model, tiny_tokens(1))
    for layer in filter(calls.__contains__, layers):
        paths = {module: path for path, module in layer.named_modules()}
        tagged = {
            module: (paths[module], set(spec.roles))
            for module in calls
            if module in paths and (spec := plan.find(paths[module]))
            if set(spec.roles) & set(spec.flags) and not plan.is_expert(paths[module])
        }
        if (layout := tuple(path for path, _ in tagged.values())) not in layouts:
            layouts.add(layout)
            args, kwargs = calls[layer]
            reached |= _check_layer(partial(layer, *args, **kwargs), tagged)
            outlets |= {path for path, roles in tagged.values() if roles <= {"o", "down"}}
    assert outlets == reached


def _check_layer(forward, tagged):
    """Returns the paths of the outlets that something reached."""
    modules, reached, feeders = list(tagged), set(), defaultdict(list)
    for index, (module, (path, roles)) in enumerate(tagged.items()):
        if roles <= {"o", "down"}:
            before, its_roles = tagged[modules[index - 1]]
            if before in reached and its_roles == roles:  # the second of two factors
                reached.add(path)
            continue
        [wanted] = {OUTLETS[role] for role in roles}
        outlet = next((later for later in modules[index:] if tagged[later][1] == {wanted}), None)
        assert outlet, f"no {wanted} follows {path}"
        reached.add(tagged[outlet][0])
        feeders[outlet].append(module)
    for outlet, group in feeders.items():
        for module in group:
            path, roles = tagged[module]
            spreads, proportional = _response(forward, module, outlet)
            assert spreads == bool(roles & {"k", "v"}), f"{path} does not move tokens as {roles} do"
            # An `up` with no gate beside it passes the activation itself.
            straight = roles == {"v"} or (roles == {"up"} and len(group) > 1)
            assert len(roles) > 1 or proportional == straight, f"{path} does not act as {roles}"
    return reached


def _response(forward, module, outlet):
    """Whether one token's output moves other tokens at `outlet`, and whether it passes unbent."""

    def outlet_input(change):
        seen = []
        with (
            module.register_forward_hook(lambda _, __, output: change(output.clone())),
            outlet.register_forward_pre_hook(lambda _, args: seen.append(args[0].clone())),
        ):
            forward()
        return seen[0].reshape(tiny_tokens().shape[1], -1)

    def one_token(output):
        rows = output.view(tiny_tokens().shape[1], -1)
        rows[18] += torch.randn(rows.shape[1], generator=torch.Generator().manual_seed(0))
        return output

    plain = outlet_input(torch.positive)
    moved = (outlet_input(one_token) - plain).norm(dim=1) > 1e-4 * plain.norm(dim=1).mean()
    assert moved.any(), "it does not reach the outlet"
    # Magnified, since small values pass straight through any smooth function.
    high, low, zero = (outlet_input(partial(torch.mul, other=factor)) for factor in (99, -99, 0))
    bent = (high + low - 2 * zero).norm() > 1e-3 * (high - zero).norm()
    return bool(moved.sum() > 1), not bent
