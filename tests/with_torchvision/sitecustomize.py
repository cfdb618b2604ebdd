"""Lets a process that has this folder in PYTHONPATH import torchvision beside a CPU build of torch.

PyPI's torchvision is built for CUDA. Its compiled operators then do not load, and its import fails
where it registers two of them. The transforms that transformers' processors use are plain PyTorch.
"""

import os
import site

import torch

site.addsitedir(os.environ["VISION_PACKAGES"])
if torch.version.cuda is None and torch.__version__.endswith("+cpu"):
    for name in ("nms", "qnms"):
        schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        torch.library.define(f"torchvision::{name}", schema)
