"""Take the fastest path that the probe accepts, at the largest pass that stays exact."""

import importlib.util
import logging

from ameicl.engine.hardware import is_out_of_memory
from ameicl.engine.hf import fuse
from ameicl.engine.hf.packed import PackedPath
from ameicl.engine.hf.probe import Path, Probe, row_limit
from ameicl.engine.hf.trunk import Trunk
from ameicl.engine.hf.unpacked import UnpackedPath
from ameicl.kernels import REFERENCE, Kernels, avx512, avx512_kernels, triton_kernels

log = logging.getLogger("ameicl")

CPU_PASS_TOKENS = 1024
GPU_PASS_TOKENS = 16384
FEWEST_PASS_TOKENS = 64
# Up to this many weights, a CPU runs a whole pass in a few hundredths of a second.
_FEW_WEIGHTS = 1 << 20


def choose_path(
    probe: Probe, plain: UnpackedPath, packed: bool, fused: bool, cache_bytes: int
) -> Path | None:
    """Swaps the model's layers if `fused`. None if no path then matches its forward pass."""
    trunk, model, pass_tokens = probe.trunk, probe.trunk.model, plain.pass_tokens
    # Layers that accelerate moves between devices must stay the objects that it hooked.
    fused = fused and len(set(getattr(model, "hf_device_map", {}).values())) <= 1
    head = model.get_output_embeddings()
    if fused:
        fuse.fuse(model, head)
    rows = int(min(pass_tokens, row_limit(trunk.config)))
    candidates: list[Path] = [
        *(PackedPath(trunk, each, rows, cache_bytes) for each in _kernels(trunk) if packed),
        UnpackedPath(trunk, pass_tokens, reuse=True),
        plain,
    ]
    path = _first_accepted(probe, candidates)
    if fused and isinstance(path, PackedPath):
        fuse.skip_unscored_rows(model, head, lambda: probe.run(path), len(path.windows))
        return None if probe.objection(path, thorough=False) else path
    return path


def _kernels(trunk: Trunk) -> list[Kernels]:
    """Fastest first."""
    if trunk.device.type == "cuda":
        if importlib.util.find_spec("triton"):
            return [triton_kernels(), REFERENCE]
        log.warning("Triton is not installed, so scoring on this GPU is slower")
    return [avx512_kernels(), REFERENCE] if avx512.suits(trunk.head.weight) else [REFERENCE]


def _first_accepted(probe: Probe, candidates: list[Path]) -> Path | None:
    objection = None
    for path in candidates:
        previous, objection = objection, probe.objection(path)
        if objection is None:
            if previous and isinstance(path, PackedPath):  # so the kernels failed, not the model
                log.warning("Using the slower PyTorch kernels, as the others failed: %s", previous)
            return path
        log.debug("The path '%s' is ruled out: %s", path.name, objection)
    return None


def fit_pass(probe: Probe, path: PackedPath, weights: int) -> float:
    """Halve the pass until a full one fits in memory and is exact.

    Returns the longest text that may be packed: a model that goes by row numbers mistakes them
    for positions. An ordinary pass of a large model would slow every start on a CPU, and rows that
    few are not known to matter, so it is not tried.
    """
    longest = row_limit(probe.trunk.config)
    on_cpu = probe.trunk.device.type == "cpu"
    if on_cpu and path.pass_tokens <= CPU_PASS_TOKENS and weights > _FEW_WEIGHTS:
        return longest
    while path.pass_tokens > FEWEST_PASS_TOKENS:
        try:
            if probe.matches(probe.run_last_in_a_full_pass(path)):
                break
            longest = path.pass_tokens // 2
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        path.pass_tokens //= 2
    return longest
