"""The random generators that user code draws from: Python's, NumPy's and torch's."""

import base64
import random
import sys
from typing import Any

import numpy as np


def seed_globals(seed: int) -> None:
    random.seed(seed)
    # NumPy and torch would make the same stream from the same 32 bits.
    np.random.seed(seed >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)  # torch.manual_seed takes far longer.


def global_generators() -> dict[str, Any]:
    torch = sys.modules.get("torch")
    return {"python": random, "numpy": np.random} | (
        {"torch": torch.default_generator} if torch else {}
    )


def is_generator(value: Any) -> bool:
    kinds = (random.Random, np.random.RandomState, np.random.Generator)
    of_torch = getattr(sys.modules.get("torch"), "Generator", ())
    return isinstance(value, (*kinds, of_torch)) and not isinstance(value, random.SystemRandom)


class Borrowed:
    """Within it the global generators may be used freely. Afterwards they are as they were."""

    def __enter__(self) -> None:
        torch = sys.modules["torch"]
        # NumPy restores a list several times faster than an array.
        self._states = random.getstate(), save(np.random), torch.get_rng_state()

    def __exit__(self, *exception: object) -> None:
        random.setstate(self._states[0])
        np.random.set_state(self._states[1])
        sys.modules["torch"].set_rng_state(self._states[2])


def save(generator: Any) -> Any:
    """Its state, in the types of JSON."""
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
