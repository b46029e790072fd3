"""Public architectures, built small from their configurations with random weights, compiled whole.

A few run by default, and `pytest --slow` runs them all.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import kilnrt
from bench import accuracy, zoo
from harness import copies_on, torch_device

QUICK = {"shufflenet_v2_x0_5", "Qwen2", "unet"}

# Each entry gives a model, its example inputs, and other inputs whose sizes differ where they may vary.
MODELS = {}


def images(*shape):
    return (randn(2, *shape),), (randn(3, *shape),)


def add_torchvision(name, shape=(3, 64, 64), **options):
    def build():
        import torchvision

        return torchvision.models.get_model(name, **options), *images(*shape)

    MODELS[name] = build


add_torchvision("resnet18")
add_torchvision("densenet121")
add_torchvision("squeezenet1_1")
add_torchvision("shufflenet_v2_x0_5")
add_torchvision("mobilenet_v2")
add_torchvision("mnasnet0_5")
add_torchvision("efficientnet_b0")
add_torchvision("regnet_y_400mf")
add_torchvision("inception_v3", (3, 75, 75), aux_logits=False, init_weights=False, transform_input=True)
add_torchvision("lraspp_mobilenet_v3_large", weights_backbone=None)
add_torchvision("deeplabv3_mobilenet_v3_large", weights_backbone=None)
add_torchvision("r2plus1d_18", (3, 4, 16, 16))


def add_timm(name, size=64, **options):
    def build():
        import timm

        return timm.create_model(name, num_classes=10, **options), *images(3, size, size)

    MODELS[name] = build


add_timm("test_byobnet")
add_timm("test_nfnet")
add_timm("test_efficientnet_evos")
add_timm("tf_efficientnet_lite0")
add_timm("convnextv2_atto")
add_timm("ghostnet_050")
add_timm("resnest14d")
add_timm("mobilevit_xxs")
add_timm("edgenext_xx_small")
add_timm("efficientvit_b0")
add_timm("pvt_v2_b0")
add_timm("repvit_m0_9")
add_timm("swinv2_tiny_window8_256", img_size=64, window_size=4, embed_dim=24, depths=(2, 2), num_heads=(2, 4))
add_timm("eva02_tiny_patch14_224", 56, img_size=56, depth=2)
add_timm("beit_base_patch16_224", img_size=64, embed_dim=48, depth=2)
add_timm("xcit_nano_12_p16_224", depth=2)
add_timm("gmlp_ti16_224", img_size=64)
add_timm("maxvit_pico_rw_256", img_size=64, depths=(1, 1, 1, 1))


class Named(nn.Module):
    """Calls a transformers model by keyword, and returns the tensors among its first outputs."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *args):
        outputs = self.model(**dict(zip(self.names, args, strict=True)))
        return [x for x in outputs.to_tuple()[:2] if isinstance(x, torch.Tensor)]


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, -2:] = 0
    return {"input_ids": torch.randint(3, 90, (batch, length)), "attention_mask": mask}


def answer(batch, length):
    return {"decoder_input_ids": torch.randint(3, 90, (batch, length - 3))}


def translation(batch, length):
    return text(batch, length) | answer(batch, length)


def pixels(batch, _):
    return {"pixel_values": randn(batch, 3, 32, 32)}


SMALL = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "use_cache": False,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
DECODER = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
PATCHES = {"image_size": 32, "patch_size": 8}


def add_transformers(name, inputs=text, head="Model", **options):
    def build():
        import transformers

        kind = getattr(transformers, name + head)
        model = kind(kind.config_class(**{k: v for k, v in (SMALL | options).items() if v is not None}))
        first, second = inputs(2, 10), inputs(3, 13)
        return Named(model, list(first)), tuple(first.values()), tuple(second.values())

    MODELS[name] = build


for name in ["Roberta", "DistilBert", "Albert", "Electra", "MPNet", "DebertaV2", "RoFormer"]:
    add_transformers(name)
add_transformers("ModernBert", local_attention=4)
for name in ["GPT2", "GPTNeoX", "OPT", "Bloom", "Falcon", "Phi"]:
    add_transformers(name)
for name in ["Llama", "Qwen2", "Qwen3", "Phi3"]:
    add_transformers(name, head="ForCausalLM", **GROUPED)
add_transformers("Mistral", head="ForCausalLM", sliding_window=4, **GROUPED)
add_transformers("Gemma2", head="ForCausalLM", sliding_window=4, **GROUPED)
add_transformers("Mixtral", head="ForCausalLM", num_local_experts=4, **GROUPED)
add_transformers("GPTJ", rotary_dim=4)
add_transformers("Mamba", lambda batch, _: {"input_ids": text(batch, 6)["input_ids"]}, state_size=4)
add_transformers("T5", translation, "ForConditionalGeneration", d_kv=8, d_ff=48, num_decoder_layers=1)
add_transformers("Bart", translation, "ForConditionalGeneration", **DECODER)
add_transformers(
    "Whisper",
    lambda batch, length: {"input_features": randn(batch, 80, 40)} | answer(batch, length),
    max_source_positions=20,
    **DECODER,
)
add_transformers(
    "Wav2Vec2",
    lambda batch, length: {"input_values": randn(batch, 100 * length)},
    "ForCTC",
    conv_dim=(16, 16),
    conv_stride=(5, 2),
    conv_kernel=(10, 3),
)
add_transformers("CLIPText")
add_transformers("SiglipVision", pixels, **PATCHES)
add_transformers("Dinov2", pixels, image_size=48, patch_size=8)
add_transformers(
    "Swin",
    pixels,
    num_attention_heads=None,
    num_hidden_layers=None,
    image_size=32,
    embed_dim=8,
    depths=[2, 2],
    num_heads=[2, 4],
    window_size=2,
)
add_transformers("Segformer", pixels, "ForSemanticSegmentation", num_attention_heads=None, depths=[1] * 4)
add_transformers("VideoMAE", lambda n, _: {"pixel_values": randn(n, 4, 3, 32, 32)}, num_frames=4, **PATCHES)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = nn.Sequential(
            nn.GroupNorm(4, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
        )
        self.second = nn.Sequential(nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1))
        self.norm, self.time = nn.GroupNorm(4, outputs), nn.Linear(16, 2 * outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        scale, shift = self.time(F.silu(time))[..., None, None].chunk(2, dim=1)
        return self.second(self.norm(self.first(x)) * (1 + scale) + shift) + self.skip(x)


class UNet(nn.Module):
    """A diffusion model's denoiser, conditioned on a time step and on text."""

    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = Block(4, 8), Block(8, 16), Block(24, 4)
        self.shrink = nn.Conv2d(8, 8, 3, stride=2)
        self.attend = nn.MultiheadAttention(16, 2, kdim=12, vdim=12, batch_first=True)

    def forward(self, x, step, context):
        angles = step[:, None] * torch.exp(-torch.arange(8, device=x.device) * 1.15)
        time = torch.cat([angles.sin(), angles.cos()], -1).to(x.dtype)
        skip = self.down(x, time)
        x = self.middle(self.shrink(F.pad(skip, (0, 1, 0, 1))), time)
        x = x + self.attend(x.flatten(2).mT, context, context, need_weights=False)[0].mT.reshape(x.shape)
        return self.up(torch.cat([F.interpolate(x, scale_factor=2.0), skip], 1), time)


def unet():
    def inputs(batch, size):
        return randn(batch, 4, size, size), torch.randint(50, (batch,)), randn(batch, size - 1, 12)

    return UNet(), inputs(2, 8), inputs(3, 12)


MODELS["unet"] = unet


def make_lifelike(model, example):
    """Fresh models have zero biases, unit norms and activations that vanish, all of which hide mistakes."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.uniform_(*((-0.1, 0.1) if name.endswith("bias") else (0.2, 0.6)))
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(*(randn(8, *x.shape[1:]) for x in example))
    model.eval()


def assert_near(got, want):
    for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-3, atol=2e-4 * theirs.abs().max().item())


def compiled_for(model, example, other, device):
    """One engine for both sets of sizes."""
    shapes = torch.export.ShapesCollection()
    for x, y in zip(example, other, strict=True):
        shapes[x] = {axis: Dim.AUTO for axis in range(x.ndim) if x.shape[axis] != y.shape[axis]}
    dynamic = shapes.dynamic_shapes(model, example)
    return kilnrt.compile(
        model, example, dynamic_shapes=dynamic, device=device, require_full_compilation=True
    )


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MODELS]
)
@pytest.mark.heavy
def test_architecture(name, device):
    model, example, other = MODELS[name]()
    make_lifelike(model.eval(), example)
    placed = copy.deepcopy(model).to(torch_device(device))
    compiled = compiled_for(placed, copies_on(device, example), other, device)
    for arguments in example, other:
        assert_near(compiled(*copies_on(device, arguments)), model(*arguments))


# In float16 BART branches on its data, which PyTorch cannot export.
@pytest.mark.parametrize("name", [name for name in MODELS if name != "Bart"])
@pytest.mark.slow
@pytest.mark.gpu
def test_architecture_in_float16(name):
    """Half types take other kernels. The engine may be about as far from float32 as eager is."""
    model, example, other = MODELS[name]()
    make_lifelike(model.eval(), example)
    half = copy.deepcopy(model).to("cuda", torch.float16)
    example, other = (zoo.in_precision(copies_on("cuda", x), torch.float16) for x in (example, other))
    compiled = compiled_for(half, example, other, "cuda")
    for arguments in example, other:
        want = model(*zoo.in_precision(copies_on("cpu", arguments), torch.float32))
        for ours, eager, exact in zip(
            *map(tree_leaves, (compiled(*arguments), half(*arguments), want)), strict=True
        ):
            error, eager_error = ((x.cpu().float() - exact).norm() / exact.norm() for x in (ours, eager))
            assert error <= accuracy.allowed_error(eager_error, torch.float16)
