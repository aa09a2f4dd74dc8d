"""Quantizes a small PyTorch model with torchao, and writes it to build/torch.mlir for IREE."""

from pathlib import Path

import numpy as np
import torch
from iree.turbine import aot
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchao.utils import unwrap_tensor_subclass

torch.manual_seed(0)
layers = torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 64)
model = torch.nn.Sequential(*layers).eval()
example = torch.randn(4, 256)

quantize_(model, Int8WeightOnlyConfig())
Path("build").mkdir(exist_ok=True)
np.save("build/torch_input.npy", example.numpy())
np.save("build/torch_output.npy", model(example).detach().numpy())

aot.export(unwrap_tensor_subclass(model), example).save_mlir("build/torch.mlir")
