"""Grad-CAM against Captum and its formula, its pictures, and the transfer examples."""

import gymnasium
import numpy as np
import pytest
import torch
from captum.attr import LayerGradCam
from PIL import Image
from stable_baselines3 import A2C, DQN, PPO
from torch import nn
from torch.nn import functional

from environments import Noise
from examples.catch import Catch, SmallCnn, demonstrate, ppo
from interference_monitor import transfer
from interference_sb3 import FQI, copy_layers, grad_cam, grad_cam_gif, grad_cam_image
from runs import curve, fingerprint, random_transitions, small


def wide_images():
    env = Noise("image")
    env.observation_space = gymnasium.spaces.Box(0, 255, (60, 84, 3), np.uint8)
    return env


FRAMES = random_transitions(wide_images(), 5).observations


@pytest.mark.parametrize("algorithm", [DQN, FQI, PPO, A2C])
@pytest.mark.parametrize("layer", [None, "cnn.4", "cnn.3"])
def test_the_standard_form_agrees_with_captum(algorithm, layer):
    model = small(algorithm, wide_images())
    policy = model.policy
    if algorithm is FQI:  # It acts with the frozen network.
        nn.init.zeros_(policy.q_net.q_net[0].weight)
    owner = policy.q_net_target if issubclass(algorithm, DQN) else policy

    def scores(images):
        if owner is not policy:
            return owner(images)
        return policy.action_net(
            policy.mlp_extractor.forward_actor(policy.extract_features(images))
        )

    method = LayerGradCam(scores, owner.features_extractor.get_submodule(layer or "cnn.5"))
    images = torch.tensor(FRAMES).permute(0, 3, 1, 2).float()
    greedy, largest = model.predict(FRAMES, deterministic=True)[0].tolist(), 0
    for action in (None, 0, 1, 2):
        maps = method.attribute(
            images, greedy if action is None else action, relu_attributions=True
        )
        expected = method.interpolate(maps, (60, 84), "bilinear")[:, 0].detach().numpy()
        heat = grad_cam(model, FRAMES, action=action, layer=layer, normalise=False)
        np.testing.assert_allclose(heat, expected, rtol=1e-3, atol=1e-4 * expected.max())
        largest = max(largest, expected.max())
    assert largest > 0


def test_positive_weights_follow_the_formula_behind_norms_and_in_place_layers():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(inplace=True))
    head = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(6 * 3 * 4, 3))
    images = torch.rand(4, 1, 8, 10)
    maps = body.eval()(images)
    weights = torch.autograd.grad(head(maps)[:, 1].sum(), maps)[0].mean(dim=(2, 3), keepdim=True)
    expected = functional.interpolate(
        (weights.relu() * maps).sum(1, True), (8, 10), mode="bilinear"
    )
    network = nn.Sequential(body, head).train().requires_grad_(False)
    heat = transfer.grad_cam(network, images, action=1, form="positive_weights")
    torch.testing.assert_close(heat, expected[:, 0] / expected.amax(dim=(1, 2, 3))[:, None, None])
    assert body.training


class Backbone(nn.Module):
    """Each of its two parts runs inside `wrap`."""

    def __init__(self):
        super().__init__()
        self.wrap = lambda part: part
        self.maps = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(inplace=True))
        self.dense = nn.Sequential(nn.Flatten(), nn.Linear(4 * 6 * 6, 5), nn.Tanh())
        self.head = nn.Linear(5, 3)

    def forward(self, images):
        return self.head(self.wrap(self.dense)(self.wrap(self.maps)(images)).clone())


@pytest.mark.parametrize(
    "wrap",
    [torch.no_grad(), torch.inference_mode(), lambda part: lambda rows: part(rows).detach()],
    ids=["no_grad", "inference_mode", "detach"],
)
def test_a_frozen_backbone_has_the_map_of_a_free_one(wrap):
    torch.manual_seed(0)
    network, images = Backbone(), torch.rand(4, 1, 8, 8)
    expected = transfer.grad_cam(network, images, form="positive_weights")
    network.wrap = lambda part: wrap(part.forward)
    with torch.inference_mode():
        assert transfer.grad_cam(network, images, form="positive_weights").equal(expected)
    assert transfer.grad_cam(network, images, form="positive_weights").equal(expected)
    assert expected.any()
    assert torch.is_grad_enabled()


def test_a_detach_within_a_formula_keeps_its_meaning_and_a_cut_graph_is_refused():
    torch.manual_seed(0)
    network, images = Backbone(), torch.rand(4, 1, 8, 8)
    options = {"form": "positive_weights", "normalise": False}
    expected = transfer.grad_cam(network, images, **options)
    network.head.register_forward_hook(lambda _, args, scores: (scores + scores.detach()) / 2)
    torch.testing.assert_close(transfer.grad_cam(network, images, **options), expected / 2)
    network.wrap = lambda part: lambda rows: torch.tensor(part(rows).tolist())
    with pytest.raises(ValueError, match="No gradient leads"):
        transfer.grad_cam(network, images)


def test_one_observation_in_either_layout_and_nothing_is_disturbed():
    model = small(PPO, wide_images())
    copy_layers(model, model, 3, freeze=True)
    before = fingerprint(model)
    with torch.no_grad():
        heat = grad_cam(model, FRAMES[1], form="positive_weights")
    assert (heat.shape, heat.max()) == ((60, 84), 1)
    batch = grad_cam(model, FRAMES.transpose(0, 3, 1, 2), form="positive_weights")
    np.testing.assert_allclose(heat, batch[1], atol=1e-4)
    assert fingerprint(model) == before
    assert all(parameter.grad is None for parameter in model.policy.parameters())


def test_float_images_may_have_their_channels_last():
    class Permuting(SmallCnn):
        def forward(self, images):
            return super().forward(images.permute(0, 3, 1, 2))

    env = Noise()
    env.observation_space = gymnasium.spaces.Box(0, 1, (12, 12, 1))
    model = small(PPO, env, {"features_extractor_class": Permuting})
    assert grad_cam(model, env.reset(seed=0)[0]).shape == (12, 12)


def test_each_image_of_a_dict_has_its_own_map():
    env = Noise("dict")
    parts = dict(env.observation_space.spaces, wide=wide_images().observation_space)
    env.observation_space = gymnasium.spaces.Dict(parts)
    model, (observation, _) = small(PPO, env), env.reset(seed=0)
    assert grad_cam(model, observation, key="image").shape == (36, 36)
    assert grad_cam(model, observation, key="wide").shape == (60, 84)
    with pytest.raises(ValueError, match=r"`key` must be one of \['image', 'wide'\]"):
        grad_cam(model, observation)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"action": 3}, "from 0 to 2"), ({"form": "other"}, "`form`"), ({"layer": "x"}, "cnn.4")],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        grad_cam(small(PPO, wide_images()), FRAMES, **options)


def test_models_without_convolutions_are_refused():
    with pytest.raises(ValueError, match="image observations"):
        grad_cam(small(), np.zeros(4))
    with pytest.raises(ValueError, match="CnnPolicy"):
        grad_cam(small(PPO, wide_images(), policy="MlpPolicy"), FRAMES)


def test_an_overlay_is_grey_where_there_is_no_heat():
    image, heat = np.zeros((2, 12, 12), np.uint8), np.zeros((12, 12))
    image[1, 0, 0], heat[3, 5] = 255, 1
    pixels = np.asarray(transfer.overlay(image, heat))[::14, ::14]
    assert [pixels[at].tolist() for at in ((0, 0), (1, 1), (3, 5))] == [
        [255, 255, 255],
        [0, 0, 0],
        [191, 191, 0],
    ]


def test_pictures_have_a_tile_for_each_model_and_observation(tmp_path):
    models, (observations, _) = {"a": ppo(seed=0), "b": ppo(seed=1)}, demonstrate(3)
    grad_cam_image(models, observations, tmp_path / "new" / "both.png")
    with Image.open(tmp_path / "new" / "both.png") as image:
        assert image.size == (3 * 174 - 6, 2 * (174 + 22) - 6)
    assert grad_cam_image(models["a"], observations[0]).size == (168, 168)
    assert grad_cam_gif(models, Catch(), tmp_path / "episode.gif") == 11
    with Image.open(tmp_path / "episode.gif") as gif:
        assert (gif.n_frames, gif.width) == (11, 2 * 174 - 6)


def test_the_examples_on_catch(example, tmp_path, capsys):
    example("copying", 256)
    assert "copied   action_net from action_net" in capsys.readouterr().out
    example("gating", 512)
    assert curve(tmp_path / "reconstruction_1", "auxiliary/cosine")
    example("pretraining", 512)
    assert (tmp_path / "grad_cam.gif").stat().st_size > 1_000


def test_the_whole_chain_on_pong(example, tmp_path, capsys):
    example("pong", 40)
    printed = capsys.readouterr().out
    assert "copied   features_extractor.linear.0" in printed
    assert "skipped  action_net: it is Linear(6×512, 6)" in printed
    assert curve(tmp_path / "pong_1", "auxiliary/open_share")
    with Image.open(tmp_path / "pong.png") as image:
        assert image.width == 5 * 174 - 6
