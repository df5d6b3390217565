"""The transfer methods, on SB3 models."""

from interference_sb3.transfer.auxiliary import AuxiliaryLossCallback
from interference_sb3.transfer.batch import AuxiliaryBatch
from interference_sb3.transfer.copying import copy_layers
from interference_sb3.transfer.demonstrations import random_observations
from interference_sb3.transfer.heat_maps import grad_cam, grad_cam_gif, grad_cam_image
from interference_sb3.transfer.losses import DistillationLoss, ImitationLoss
from interference_sb3.transfer.pretraining import pretrain
from interference_sb3.transfer.rehearsal import RehearsalCallback

__all__ = [
    "AuxiliaryBatch",
    "AuxiliaryLossCallback",
    "DistillationLoss",
    "ImitationLoss",
    "RehearsalCallback",
    "copy_layers",
    "grad_cam",
    "grad_cam_gif",
    "grad_cam_image",
    "pretrain",
    "random_observations",
]
