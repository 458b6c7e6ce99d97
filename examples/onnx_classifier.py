"""Score a classifier in ONNX Runtime with fixed shapes. Usage: onnx_classifier.py SST2_DEV.tsv [BATCH_SIZE...]

It needs the `torch` extra, and: pip install onnx onnxscript onnxruntime
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

import tokenway as tw

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
INPUTS = ["input_ids", "attention_mask"]


def compile_model(path, shape):
    """A graph that takes this shape and no other, as an accelerator's compiler would make."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
    samples = {name: torch.ones(shape, dtype=torch.int64) for name in INPUTS}
    torch.onnx.export(model, (), path, kwargs=samples, input_names=INPUTS, output_names=["logits"], verbose=False)
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def evaluate(data, folder, batch_size):
    store = tw.prepare(data, folder / "store", MODEL)
    shape = (batch_size, int(store.lengths("input_ids").max()))
    export = tw.export(store, folder / "export", length=shape[1], batch_size=batch_size, inputs=INPUTS)

    # This is the runtime's part, which ais_bench or msame does on an Ascend device: files in, files out.
    session = compile_model(folder / "model.onnx", shape)
    (folder / "outputs").mkdir()
    for i in range(export.batches):
        feed = {name: np.fromfile(export.path / name / f"{name}_{i}.bin", np.int64).reshape(shape) for name in INPUTS}
        session.run(["logits"], feed)[0].tofile(folder / "outputs" / f"input_ids_{i}_0.bin")

    return tw.score(export.path, folder / "outputs")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for size in map(int, sys.argv[2:] or [8]):
        with tempfile.TemporaryDirectory() as scratch:
            report = evaluate(sys.argv[1], Path(scratch), size)
        print(f"batch size {size}: {report['correct']} of {report['rows']} right, accuracy {report['accuracy']:.4f}")
