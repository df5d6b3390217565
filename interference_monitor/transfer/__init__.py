"""Layer copying, pre-training and Grad-CAM, on plain torch modules."""

from interference_monitor.transfer.actor import Actor, distillation_loss, evaluating
from interference_monitor.transfer.copying import Copied, Route, copy_along, copy_layers
from interference_monitor.transfer.grad_cam import Form, grad_cam
from interference_monitor.transfer.layers import Layer, keeps_statistics, layers_among, layers_of
from interference_monitor.transfer.overlays import overlay, sheet
from interference_monitor.transfer.pretraining import Pretrained, pretrain
from interference_monitor.transfer.rows import count_rows, take_rows
from interference_monitor.transfer.values import Experience, chained, continues

__all__ = [
    "Actor",
    "Copied",
    "Experience",
    "Form",
    "Layer",
    "Pretrained",
    "Route",
    "chained",
    "continues",
    "copy_along",
    "copy_layers",
    "count_rows",
    "distillation_loss",
    "evaluating",
    "grad_cam",
    "keeps_statistics",
    "layers_among",
    "layers_of",
    "overlay",
    "pretrain",
    "sheet",
    "take_rows",
]
