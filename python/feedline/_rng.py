"""Seeding, saving and restoring the random generators of Python, NumPy and torch."""

import base64
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

# Code that reads `torch.initial_seed()` puts it into int64 tensors.
_TORCH_SEED_MASK = (1 << 63) - 1
_KINDS = (random.Random, np.random.RandomState, np.random.Generator)


seed_python = random.seed


def seed_numpy(seed: int) -> None:
    # NumPy and torch would produce the same stream from the same 32 bits.
    np.random.seed(seed >> 32)


def seed_torch(seed: int) -> None:
    if torch := sys.modules.get("torch"):
        # torch.manual_seed takes far longer.
        torch.default_generator.manual_seed(seed & _TORCH_SEED_MASK)


def seed_globals(seed: int) -> None:
    seed_python(seed)
    seed_numpy(seed)
    seed_torch(seed)


def branch_globals(number: int) -> None:
    """Seeds each global generator from its own state and `number`.

    Generators that were equal in two processes stay equal, and those that differed still differ.
    """
    random.seed(random.getrandbits(63) + number)
    np.random.seed([*np.random.randint(1 << 31, size=2), number])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int(torch.randint(1 << 62, ())) + number)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif not isinstance(generator, np.random.RandomState):
        generator.manual_seed(seed & _TORCH_SEED_MASK)
    elif (kind := type(generator._bit_generator)) is np.random.MT19937:
        generator.seed(seed >> 32)
    else:
        generator.set_state(np.random.RandomState(kind(seed)).get_state(False))


def global_generators() -> dict[str, Any]:
    torch = sys.modules.get("torch")
    return {"python": random, "numpy": np.random} | (
        {"torch": torch.default_generator} if torch else {}
    )


def is_generator(value: Any) -> bool:
    kind = type(value)
    of_torch = getattr(sys.modules.get("torch"), "Generator", ())
    return issubclass(kind, (*_KINDS, of_torch)) and not issubclass(kind, random.SystemRandom)


def is_held_generator(value: Any) -> bool:
    """Whether `value` is a CPU generator other than the global ones."""
    if not is_generator(value) or str(getattr(value, "device", "cpu")) != "cpu":
        return False
    behind_modules = random.seed.__self__, np.random.random.__self__  # type: ignore[attr-defined]
    return not any(value is own for own in (*behind_modules, *global_generators().values()))


class PreservedRng:
    """Saves the global generators on entry, and restores them on exit."""

    def __enter__(self) -> None:
        torch = sys.modules.get("torch")
        # NumPy restores a list several times faster than an array.
        self._states = random.getstate(), save(np.random), torch and torch.get_rng_state()
        self._added: list[tuple[Any, Any]] = []

    def add(self, generators: Iterable[Any]) -> None:
        """Also restores these generators on exit."""
        self._added += [(generator, save(generator)) for generator in generators]

    def __exit__(self, *exception: object) -> None:
        random.setstate(self._states[0])
        np.random.set_state(self._states[1])
        if self._states[2] is not None:
            sys.modules["torch"].set_rng_state(self._states[2])
        for generator, state in reversed(self._added):
            restore(generator, state)


class PrivateRng:
    """Swaps in private states of the global generators. `start` seeds them on first entry."""

    def __init__(self, start: Callable[[], None]) -> None:
        self._start = start
        self._outer = PreservedRng()
        self._own: PreservedRng | None = None

    def __enter__(self) -> None:
        self._outer.__enter__()
        if self._own is None:
            self._start()
        else:
            self._own.__exit__()

    def __exit__(self, *exception: object) -> None:
        self._own = PreservedRng()
        self._own.__enter__()
        self._outer.__exit__()


def save(generator: Any) -> Any:
    """The generator's state, as JSON-compatible values."""
    if generator is random or isinstance(generator, random.Random):
        version, words, spare = generator.getstate()
        return [version, list(words), spare]
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _plain(generator.get_state(False))
    return base64.b64encode(generator.get_state().numpy().tobytes()).decode()


def restore(generator: Any, state: Any) -> None:
    if generator is random or isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _plain(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
