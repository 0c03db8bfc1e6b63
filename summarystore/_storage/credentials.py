"""Keeps credentials out of pickles, and gets them to the processes that work for this one.

A writer lives in a training state, and a summary in a dataset, so their pickles end up in
checkpoints and caches. A pickled `Location` therefore holds only the options that are known to be
harmless, such as the endpoint, and a random key to the rest. What it can reach depends on where it
is loaded:

- In this process or a fork of it, the key finds the credentials again.
- A worker gets them along with its task: ours by `WithCredentials`, and those of `multiprocessing`,
  such as a data loader's, because that module's pickles go only down a pipe.
- Any other process has to find credentials where the client usually looks for them.
"""

import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

from summarystore._storage import urls

_T = TypeVar("_T")

# Any option of any filesystem may be a secret, so this lists the texts that are not.
_PUBLIC_NAMES = {
    *("endpoint_url", "region_name", "profile", "addressing_style", "signature_version", "verify"),
    *("project", "default_location", "requester_pays", "account_name", "host"),
    *("protocol", "target_protocol", "cache_storage", "ServerSideEncryption", "SSEKMSKeyId", "ACL"),
}

_kept: dict[str, Any] = {}


def split(options: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the options that a pickle may hold, and the names of the others."""
    public: dict[str, Any] = {}
    secret_names = []
    for name, value in options.items():
        if isinstance(value, Mapping):
            inner, inner_names = split(value)
            secret_names += [name] * bool(inner_names)
            if inner or not inner_names:
                public[name] = inner
        elif _is_public(name, value):
            public[name] = value
        else:
            secret_names.append(name)
    return public, secret_names


def _is_public(name: str, value: object) -> bool:
    if not isinstance(value, str):
        return value is None or isinstance(value, int | float)
    if name == "token":
        return value in urls.TOKEN_KINDS
    return name in _PUBLIC_NAMES and "@" not in value and "?" not in value


def keep(secrets: object) -> str:
    """Remember `secrets` in this process, and return a key that says nothing about them."""
    for key, known in _kept.copy().items():
        if known == secrets:
            return key
    _kept[key := os.urandom(16).hex()] = secrets
    return key


def kept(key: str) -> Any:
    """Return what `keep` was given, or None if that was in another process."""
    return _kept.get(key)


def note_on(missing: Sequence[str]) -> str:
    """Return what an error should add if a pickle has left these options behind."""
    if not missing:
        return ""
    return (
        f" This object came from a pickle, which holds no credentials (left out: "
        f"{', '.join(missing)}). Give this process its own, as through AWS_ACCESS_KEY_ID or "
        "GOOGLE_APPLICATION_CREDENTIALS, or open the log anew with storage_options."
    )


class WithCredentials(Generic[_T]):
    """A task for an executor. If it is sent to another process, its `Location`s work there."""

    def __init__(self, task: Callable[[], _T]) -> None:
        self._task = task

    def __call__(self) -> _T:
        return self._task()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (bytes(ForkingPickler.dumps(self._task)),)


def send_to_workers(cls: type[_T], reduce: Callable[[_T], tuple[Any, ...]]) -> None:
    """Have `WithCredentials` and `multiprocessing` pickle a `cls` by `reduce`, which keeps all."""
    ForkingPickler.register(cls, reduce)
