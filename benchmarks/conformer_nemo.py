"""NeMo's side of conformer.py: for each line of input, run the model on WORK/samples.npy and print the time."""

import os
import sys
import time
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
os.environ |= {"OTEL_SDK_DISABLED": "true", "ONE_LOGGER_ENABLED": "false"}

import nemo
import numpy as np
import torch
from nemo.collections.asr.models import EncDecCTCModel
from omegaconf import OmegaConf

MODULES = "nemo.collections.asr.modules"
LABELS = [" ", *(chr(0x4E00 + number) for number in range(1023))]
CONFIG = {
    "sample_rate": 16_000,
    "labels": LABELS,
    "preprocessor": {
        "_target_": f"{MODULES}.AudioToMelSpectrogramPreprocessor",
        "window_size": 0.025,
        "features": 80,
        "n_fft": 512,
        "pad_to": 0,
    },
    "encoder": {"_target_": f"{MODULES}.ConformerEncoder", "feat_in": 80, "n_layers": 18, "d_model": 512, "n_heads": 8},
    "decoder": {"_target_": f"{MODULES}.ConvASRDecoder", "feat_in": 512, "num_classes": 1024, "vocabulary": LABELS},
}


def main():
    work = Path(sys.argv[1])
    archive = work / "model.nemo"
    if archive.exists():
        model = EncDecCTCModel.restore_from(str(archive), map_location="cpu")
    else:
        torch.manual_seed(0)
        model = EncDecCTCModel(OmegaConf.create(CONFIG))
        model.save_to(str(archive))
    model.eval()
    print(
        f"answer: NeMo {nemo.__version__} on torch {torch.__version__}, {torch.get_num_threads()} threads", flush=True
    )
    for _ in sys.stdin:
        samples = torch.from_numpy(np.load(work / "samples.npy"))
        started = time.perf_counter()
        with torch.inference_mode():
            log_probs, frames, _ = model(input_signal=samples[None], input_signal_length=torch.tensor([len(samples)]))
        took = time.perf_counter() - started
        np.save(work / "log_probs.npy", log_probs[0, : int(frames)].numpy())
        print(f"answer: {took}", flush=True)


if __name__ == "__main__":
    main()
