"""Loading a language model, and choosing its device."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NoReturn, TypeAlias

from tokenway.core.errors import DataError, brief, import_extra

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

Device: TypeAlias = "str | int | torch.device"


def model_on(model: torch.nn.Module | str | os.PathLike[str], device: Device | None) -> PreTrainedModel:
    """A name or folder is loaded. A caller's own model is never moved."""
    if isinstance(model, str | os.PathLike):
        return load_model(model, device)
    if device is not None and (wanted := _checked_device(device)) != model.device:
        cause = f"device is {wanted}, and the model is on {model.device}"
        raise DataError(cause, "Move the model with model.to(device), or leave out device.")
    return model


def load_model(
    name: str | os.PathLike[str],
    device: Device | None = None,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
) -> PreTrainedModel:
    """A causal or encoder-decoder model, by default on the accelerator if there is one. On the CPU it is float32."""
    torch, transformers = (import_extra(module, "torch", "Generating") for module in ("torch", "transformers"))
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    place = _checked_device(device)
    dtype = "float32" if place.type == "cpu" else "auto"
    where = {"revision": revision, "subfolder": subfolder or "", "trust_remote_code": False}
    try:
        is_seq2seq = transformers.AutoConfig.from_pretrained(name, **where).is_encoder_decoder
        loader = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
        model = loader.from_pretrained(name, dtype=dtype, **where)
    except (OSError, ValueError) as error:
        cause = f"transformers can't load it as a language model: {str(error).splitlines()[0]}"
        remedy = "Give the Hugging Face name or the folder of a model that writes text: causal or encoder-decoder."
        raise DataError(cause, remedy, f"model {name}") from None
    return model.to(place)


def refuse_logits(place: str) -> NoReturn:
    """For a row that the sampler gave -1."""
    remedy = "Check the model's weights and dtype, and that the bans and allowed ids leave a token."
    raise DataError("the logits hold NaN or +inf, or no token is allowed", remedy, place)


def _checked_device(device: Device) -> torch.device:
    """With its index. It is tried, since torch takes the name of a device that this machine lacks."""
    torch = import_extra("torch", "torch", "Generating")
    try:
        probe = torch.zeros(1, device=int(device) if isinstance(device, str) and device.isdecimal() else device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:  # Each kind of device has its own.
        found = torch.accelerator.current_accelerator(check_available=True)
        remedy = f"Give 'cpu' or '{found}'." if found else "Give 'cpu': torch finds no accelerator."
        raise DataError(f"torch can't use the device {brief(device)}: {brief(error, 100)}", remedy) from None
    return probe.device
