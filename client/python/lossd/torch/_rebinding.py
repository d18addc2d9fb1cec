"""Giving a remote weight other values, of any shape or type, as `weight.data = other` does.

It keeps its name. As in PyTorch, whatever still views the old values goes on seeing those.
"""

from __future__ import annotations

import weakref

import torch

from lossd.torch._anchored import Anchored
from lossd.torch._ledger import Account
from lossd.torch._slots import set_state_aside
from lossd.torch._values import Values

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


def copy_into(values: Values, source: torch.Tensor) -> None:
    if isinstance(source, Anchored) and source._contents is values:
        return
    if isinstance(source, Anchored) and _can_copy_on_server(source._contents, values):
        values.assign(source._contents)
    else:
        values.write(source.detach().to("cpu", values.dtype).expand(values.shape))


def assign(account: Account, other: torch.Tensor) -> None:
    is_state = bool(account.values.state)
    if not is_state and other.dtype != account.values.dtype:
        _check_dtype(account.values, other.dtype)
    if tuple(other.shape) != account.values.shape:
        _replace(account, other)
    else:
        account.values.check_not_resumed()
        if not is_state and other.dtype != account.values.dtype:
            cast(account, other.dtype)
        _leave_views_behind(account)
        copy_into(account.values, other)
    if isinstance(other, Anchored) and not other._contents.is_spare:
        account.values.note_alias(other._contents)


def cast(account: Account, dtype: torch.dtype) -> None:
    _check_dtype(account.values, dtype)
    if account.values.dtype not in _CASTABLE:
        _replace(account, account.values.read().to(dtype))
        return
    if account.values.resident.read_only:
        account.values = account.values.copy(dtype)
        return
    _leave_views_behind(account)
    account.values.resident._cast(dtype)
    if dtype == torch.float32 and (master := account.slots.pop("master", lambda: None)()):
        master.gone = f"{master} is gone, since a float32 weight needs none."


def _can_copy_on_server(source: Values, target: Values) -> bool:
    are_floats = source.dtype in _CASTABLE and target.dtype in _CASTABLE
    is_like = source.shape == target.shape and source.shape != ()
    return are_floats and is_like and source.client is target.client


def _check_dtype(values: Values, dtype: torch.dtype) -> None:
    if dtype not in _CASTABLE:
        raise RuntimeError(
            f"{values} cannot become {dtype}, since lossd computes in float32. Use float32, "
            "bfloat16 or float16, and cast only the local modules to anything else."
        )


def _leave_views_behind(account: Account) -> None:
    if account.values.state:
        return
    before = weakref.ref(account.values)
    account.values = account.values.successor()
    if (viewed := before()) is None:
        return
    try:
        viewed.set_aside(viewed.resident._copy())
    except BaseException:
        viewed.move_to(viewed.resident)
        account.values = viewed
        raise


def _replace(account: Account, other: torch.Tensor) -> None:
    """By a new resident, which is in no group."""
    if account.values.state or (account.values.sharers and account.values.sharers.count > 1):
        raise RuntimeError(
            f"{account.values} cannot change its shape here. Resize a weight before DDP or an "
            "optimizer of several ranks has it, and put a new tensor into optimizer.state."
        )
    _leave_views_behind(account)
    set_state_aside(account)
    values, old = account.values, account.values.resident
    name = None if old.leased or old.read_only else old.name
    new = values.client.put(name, other, origin=old.origin, replace=True, **old._beside())
    account.set_gradient(None)
    account.close()
    account.has_own_state = True
    account.values = Values.of(new if name else new._deleted_with_handle())
    account.values.is_remade = name is not None
