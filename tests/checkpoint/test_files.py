"""Tensor files, and the memory that writing and reading them takes."""

import weakref
import zlib

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from plait.checkpoint.files import Checksum, PendingTensor, write_tensors
from plait.parallel.store import ParameterStore
from plait.train import exporting
from plait.train import run as training
from plait.train.saving import Saver
from tests.support.runs import plait, read_weights


def test_safetensors_reads_what_we_write(tmp_path):
    table = torch.arange(15.0).view(3, 5)
    tensors = {
        "flags": table > 4,
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 4),
        "transposed": table.bfloat16().t(),
        "corner": table[:1, 2],
        "fp8 é": table.to(torch.float8_e4m3fn),
        "wide": table.double(),
        "tied": table,
        "tied too": table,
    }
    pending = [PendingTensor(name, t.shape, t.dtype, t.detach) for name, t in tensors.items()]
    path = tmp_path / "all.safetensors"
    checksum = write_tensors(path, pending)
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
    assert checksum == Checksum(path.stat().st_size, zlib.crc32(path.read_bytes()))


class NewBytes(TorchDispatchMode):
    """The most that was alive at once, of the tensors that were made within the block."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        has_memory = isinstance(result, torch.Tensor) and not result.is_meta
        if has_memory and not operation._schema.returns[0].alias_info:
            self.sizes[result.untyped_storage()] = result.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_save_resume_and_export_hold_one_tensor_at_a_time(run, tmp_path, monkeypatch, tuner):
    peaks = {}

    def measure(owner, name):
        function = getattr(owner, name)

        def measured(*arguments, **options):
            with NewBytes() as new:
                result = function(*arguments, **options)
            peaks[name] = new.peak
            return result

        monkeypatch.setattr(owner, name, measured)

    measure(Saver, "start")
    measure(ParameterStore, "load")
    measure(training, "restore_optimizer")
    measure(exporting, "export")
    run |= {"tuner_type": tuner, "merge_lora": tuner == "lora", "lr_decay_style": "constant"}
    assert [plait("sft", **run | {"train_iters": steps}) for steps in (1, 2)] == [0, 0]
    flags = {"output_dir": tmp_path / "x", "torch_dtype": "float16", "merge_lora": tuner == "lora"}
    assert plait("export", model=run["output_dir"] / "checkpoint-2", **flags) == 0

    sizes = [tensor.nbytes for tensor in read_weights(run["model"]).values()]
    assert len(peaks) == 4
    assert 0 < max(peaks.values()) <= 2 * max(sizes) < sum(sizes) / 3  # it, and a converted copy
